"""From sound to the windows that a recogniser hears, and from what it has heard to records."""

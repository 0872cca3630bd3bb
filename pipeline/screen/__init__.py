"""Following lines of text on screen through time."""

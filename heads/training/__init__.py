"""One trainer for all heads."""

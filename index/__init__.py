"""Search over stored features."""

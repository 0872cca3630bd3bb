"""From a file to upright RGB pictures, found by time."""

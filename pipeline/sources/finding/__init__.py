"""From what a user names to a stream of sources."""

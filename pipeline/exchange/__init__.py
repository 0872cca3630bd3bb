"""Features to and from other teams."""

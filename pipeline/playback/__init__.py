"""A stored video's pictures and clips for people to look at."""

"""Heads that rank videos for a text: LAFF and TeachCLIP."""

"""What is computed from a video."""

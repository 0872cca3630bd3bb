"""What people decided about videos: their columns and removals."""

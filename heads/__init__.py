"""What trains on stored features, with its annotations and metrics."""

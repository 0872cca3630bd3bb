"""Linear layers for inference, in each precision."""

"""Encoding texts and images with the model behind a stored feature."""

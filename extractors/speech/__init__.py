"""Hearing speech: the voice detector, and Whisper."""

"""Deciding what to extract, and the worker that does it."""

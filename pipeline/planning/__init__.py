"""Comparing sources with the store, and making a task of what is missing."""

"""Exporting and importing features."""

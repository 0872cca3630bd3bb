"""Exporting features, and importing them from exports and other programs' files."""

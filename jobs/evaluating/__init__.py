"""Measuring searches, and fusing runs."""

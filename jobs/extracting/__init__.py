"""Filling a store from videos."""

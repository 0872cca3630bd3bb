"""Keeping a store compact and consistent."""

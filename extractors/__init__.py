"""Backbones: their weights, preprocessing and text sides."""

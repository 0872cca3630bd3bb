"""Shots: the detector, and tables of boundaries."""

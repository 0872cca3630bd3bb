"""Reaching a store's files, on a disk or in a bucket."""

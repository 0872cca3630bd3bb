"""Doing tasks: decoding, running steps and writing shards."""

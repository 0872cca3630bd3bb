"""Indexing a store, and answering queries from it."""

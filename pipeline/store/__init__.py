"""The store: immutable HDF5 shards, and the rules that say which entry counts."""

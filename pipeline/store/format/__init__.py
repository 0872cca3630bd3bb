"""The files of a store: shards, their entries, receipts and the header cache."""

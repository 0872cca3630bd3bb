"""The FAISS index: it proposes candidates, which are then scored exactly from the shards."""

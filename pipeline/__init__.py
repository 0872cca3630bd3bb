"""From sources through decoding and sampling to the store, and out of it again."""

"""An index whose sub-indexes are built and held by Ray's nodes."""

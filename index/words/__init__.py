"""Finding what is said and what is written."""

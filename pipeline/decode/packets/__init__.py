"""Reading a file's bytes and packets, and checking that none is missing."""

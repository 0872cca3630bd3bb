"""Finding and reading the lines of text in a picture, with PP-OCRv6."""

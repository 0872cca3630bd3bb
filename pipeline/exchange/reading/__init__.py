"""Reading exports and other programs' feature files."""

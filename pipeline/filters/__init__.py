"""The filter language, and testing videos' columns with it."""

"""Reading and writing subtitles."""

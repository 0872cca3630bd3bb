"""From a video's file to its pictures and sound."""

"""Heads that rank the moments of a video: MMN and MGQP."""

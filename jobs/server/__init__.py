"""The search server: a page, and an HTTP API."""

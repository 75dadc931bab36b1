"""Starts a process in the service's Python, asks it questions, and ends it."""

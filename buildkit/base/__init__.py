"""Errors, events, processes, files and locks."""

"""Stored builds: listing, installing and removing them."""

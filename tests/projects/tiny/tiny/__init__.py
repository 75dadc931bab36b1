"""A package to install into."""

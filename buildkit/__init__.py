"""Rebuild, prove, install and pin GPU extension modules."""

__version__ = "0.4.0"

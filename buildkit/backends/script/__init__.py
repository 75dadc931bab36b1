"""Asks a project's own setup.py, or scikit-build-core, how it builds. Both other backends use this."""

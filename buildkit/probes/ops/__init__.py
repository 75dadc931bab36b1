"""Runs operators in the service's Python. The two workers are scripts, and import the others."""

"""Runs operators in the service's Python. `ops_worker.py` is the script, and imports the others."""

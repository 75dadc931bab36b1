"""The operator checklist."""

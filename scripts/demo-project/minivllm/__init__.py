"""The Python side of the demo."""

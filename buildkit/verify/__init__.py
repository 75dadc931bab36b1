"""The seven gates."""

"""Holds a build against a clean, plain one, and confirms what the accelerator has made."""

"""Faster ways to compile one source: passes side by side, groups of kernels, and the shortcuts of a draft."""

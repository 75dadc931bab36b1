"""Parses the libraries that a source opens with once, for clang and GCC alike."""

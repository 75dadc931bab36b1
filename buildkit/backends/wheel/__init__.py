"""A project that pip would build: its own build runs to its end, and its wheel says what is installed."""

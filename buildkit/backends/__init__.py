"""Build systems. `api` says what one must do, and `choose` picks it."""

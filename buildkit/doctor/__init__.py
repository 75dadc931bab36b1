"""Setting up: `init`, `doctor` and the configure benchmark."""

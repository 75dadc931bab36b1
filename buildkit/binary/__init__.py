"""What is in a binary: ELF, fat binaries, kernels, and whether two hold the same code."""

"""Reading ELF files, fat binaries and kernels."""

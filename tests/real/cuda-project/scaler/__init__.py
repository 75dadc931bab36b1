"""A package with one CUDA op, for tests/real/check-cuda."""

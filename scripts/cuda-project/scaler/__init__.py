"""A package with one CUDA op, for scripts/check-cuda."""

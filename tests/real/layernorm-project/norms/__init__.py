"""The kernels of vLLM that normalise a row."""

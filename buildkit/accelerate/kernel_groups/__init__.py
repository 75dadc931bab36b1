"""Compiles a HIP source's device code as groups of kernels, cut from the plain compiler's IR."""

"""Torch ops for the CPU, with faults that a flag switches on."""

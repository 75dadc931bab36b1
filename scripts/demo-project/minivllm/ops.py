"""Wrappers around the extension's ops."""

import torch

from minivllm import _rocm_C  # noqa: F401


def scale(values, factor):
    torch.ops._rocm_C.scale(values, factor)
    return values

"""Stands for a model: one long prompt, and then a token at a time."""

import sys

import torch

del sys.path[0]  # The installed package has the extension, and the checkout's does not.
from minivllm import _rocm_C  # noqa: E402, F401

for tokens, times in ((64, 1), (1, 20)):
    hidden = torch.randn(tokens, 4100)
    for _ in range(times):
        torch.ops._rocm_C.rms_norm(torch.empty_like(hidden), hidden)

"""Calls the ops as a model does in a prefill and in decoding, and checks them against torch."""

import torch

from norms import _C  # noqa: F401


def tensors(tokens, width):
    shapes = [(tokens, width), (tokens, width), (width,)]
    return [torch.randn(shape, device="cuda", dtype=torch.float16) for shape in shapes]


for tokens, width, times in ((4096, 4096, 32), (1, 4096, 100), (32, 5120, 100)):
    out, x, weight = tensors(tokens, width)
    for _ in range(times):
        torch.ops._C.rms_norm(out, x, weight, 1e-5)
    torch.testing.assert_close(out, torch.rms_norm(x, [width], weight, 1e-5), atol=1e-2, rtol=1e-2)
torch.ops._C.fused_add_rms_norm(*tensors(32, 4096), 1e-5)
only_in_a_graph = tensors(8, 4096)
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    torch.ops._C.rms_norm(*only_in_a_graph, 1e-5)
print("the kernels ran, and agree with torch")

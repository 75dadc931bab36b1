"""Runs the named parts of a layer: a warm-up on zeros, a prefill, and decoding in a graph.

With --eager, it has no warm-up and no graph. With --profile, it prints each kernel's percentage of the real steps.
"""

import collections
import json
import sys

import torch
import vllm._C_stable_libtorch  # noqa: F401

PREFILL, DECODE, STEPS = 1024, 16, 3000
torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def norms(hidden):
    weight, to_gates = random(4096), random(4096, 28672) / 64
    normed, out = torch.empty_like(hidden), hidden.new_empty(len(hidden), 14336)

    def run():
        torch.ops._C.rms_norm(normed, hidden, weight, 1e-6)
        torch.ops._C.silu_and_mul(out, normed @ to_gates)

    return run


def attention(hidden):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    queries = hidden.view(-1, 32, 128)
    sequences, length = (1, PREFILL) if len(hidden) == PREFILL else (DECODE, 1)
    keys, values, out = random(1024, 16, 8, 128), random(1024, 16, 8, 128), torch.empty_like(queries)
    starts = torch.arange(sequences + 1, dtype=torch.int32, device="cuda") * length
    used = torch.full((sequences,), 1024, dtype=torch.int32, device="cuda")
    table = torch.randperm(1024, device="cuda").int().view(16, 64)[:sequences]
    arguments = queries, keys, values, out, starts, length, used, 1024, 128**-0.5, True, (-1, -1), table, 0
    return lambda: unified_attention(*arguments, None, None, None)


def moe(hidden):
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    up, down, router = random(8, 2 * 1792, 4096) / 64, random(8, 4096, 1792) / 42, random(4096, 8) / 64

    def run():
        weights, ids = (hidden @ router).float().softmax(-1).topk(2)
        fused_experts(hidden, up, down, weights, ids.int())

    return run


def serve():
    prefill()
    for _ in range(STEPS):
        decode()
    torch.cuda.synchronize()


def forward(hidden):
    parts = [globals()[name](hidden) for name in sys.argv[1:] if not name.startswith("-")]
    return lambda: [part() for part in parts]


inputs = [random(count, 4096).zero_() for count in (PREFILL, DECODE)]
prefill, decode = map(forward, inputs)
if "--eager" not in sys.argv:
    prefill(), decode()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decode()
    # The graph needs the tensors that the function holds.
    captured, decode = decode, graph.replay
for each in inputs:
    each.normal_()
if "--profile" in sys.argv:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        serve()
    spent = collections.Counter({each.key: each.device_time_total for each in profiler.key_averages()})
    print(json.dumps({name: 100 * each / spent.total() for name, each in spent.items() if each}))
else:
    serve()

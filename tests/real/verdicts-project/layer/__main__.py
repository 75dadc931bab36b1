"""Warms up on zeros at 51 graph sizes, prefills in chunks, and decodes in graphs.

With the name of an op, it prints the time that this op takes over the real steps instead.
"""

import statistics
import sys

import torch

from layer import _C, halving

SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]
CHUNK, CHUNKS, LAYERS = 2048, 3, 4
DECODED = {1: 40, 4: 200, 16: 300, 32: 300, 64: 100}
ops = torch.ops._C
torch.set_default_device("cuda")
torch.manual_seed(0)


def weights(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


embedding, to_qkv, to_gates = weights(1000, 4096), weights(4096, 6144) / 64, weights(4096, 28672) / 64
angles = torch.arange(16384)[:, None] * 10000 ** -torch.linspace(0, 1, 64)
table = torch.cat([angles.cos(), angles.sin()], -1).bfloat16()
cache = torch.zeros(2, 32768, 16, 8, 128, dtype=torch.bfloat16)
one, scale = torch.ones(1), torch.full((1,), 0.02)
tokens, positions, slots = torch.zeros(3, CHUNK, dtype=torch.int64)


def layer(count):
    """Returns each op's call."""
    hidden = embedding[tokens[:count]]
    q, k, v = (hidden @ to_qkv).split([4096, 1024, 1024], -1)
    gates, bytes_ = hidden @ to_gates, torch.empty(count, 4096, dtype=torch.int8)
    floats, scales = torch.empty(count, 4096, dtype=torch.float8_e4m3fn), torch.empty(count, 1)
    out, heads = torch.empty(count, 14336, dtype=torch.bfloat16), (count, 8, 128)
    return {
        "rotary": lambda: ops.rotary(positions[:count], q, k, 128, table, True, 0, False),
        "store": lambda: ops.store(k.view(heads), v.view(heads), *cache, slots[:count], "auto", one, one),
        "to_int8": lambda: ops.to_int8(bytes_, hidden, scales, None),
        "to_fp8": lambda: ops.to_fp8(floats, hidden, scale, None),
        "silu_and_mul": lambda: ops.silu_and_mul(out, gates),
    }


def forward(count):
    for _ in range(LAYERS):
        for call in layer(count).values():
            call()


def feed(start):
    tokens.random_(1000)
    positions.copy_(torch.arange(start, start + CHUNK))
    slots.copy_(torch.randperm(32768 * 16)[:CHUNK])


def serve():
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    slots.fill_(-1)
    forward(CHUNK)
    for size in reversed(SIZES):
        forward(size)
        graphs[size] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[size], pool):
            forward(size)
    for chunk in range(CHUNKS):
        feed(chunk * CHUNK)
        forward(CHUNK)
    for size, steps in DECODED.items():
        for step in range(steps):
            feed(CHUNKS * CHUNK + step)
            graphs[size].replay()
    values = torch.ones(32)
    _C.doubling(values.data_ptr())
    halving.halve[(1,)](values)
    torch.cuda.synchronize()


def seconds(op, count):
    call, graph, times = layer(count)[op], torch.cuda.CUDAGraph(), []
    call()
    with torch.cuda.graph(graph):
        for _ in range(400):
            call()
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 400e3)
    return statistics.median(times)


if sys.argv[1:]:
    feed(CHUNKS * CHUNK)
    print(sum(steps * seconds(sys.argv[1], size) for size, steps in (DECODED | {CHUNK: CHUNKS}).items()))
else:
    serve()

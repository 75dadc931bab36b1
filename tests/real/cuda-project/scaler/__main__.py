"""python -m scaler TRACE COUNT...: scales ones of each count under the profiler, and prints the results."""

import importlib
import sys

import torch

importlib.import_module("scaler._C")
inputs = [torch.ones(int(count), device="cuda") for count in sys.argv[2:]]
with torch.profiler.profile(record_shapes=True) as profiler:
    outputs = [torch.ops.scaler.scale(ones) for ones in inputs]
    torch.cuda.synchronize()
profiler.export_chrome_trace(sys.argv[1])
print(*(output.mean().item() for output in outputs))

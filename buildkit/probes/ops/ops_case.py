"""Builds one operator's inputs, runs it on a device, and compares it with its reference on the CPU."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import os
import re
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist

TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
# Elements between the rows of a strided input. It keeps the alignment that vectorised kernels need.
ROW_GAP = 64


def load(module: str) -> None:
    if module.endswith(".so"):
        torch.ops.load_library(module)
    else:
        importlib.import_module(module)


def find_operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    return functools.reduce(getattr, [namespace, *rest.split(".")], torch.ops)


def open_device(name: str, rank: int = 0) -> Any:
    device = torch.device(name)
    module: Any = getattr(torch, device.type, None)
    if device.type != "cpu" and hasattr(module, "set_device"):
        device = torch.device(device.type, ((device.index or 0) + rank) % max(module.device_count(), 1))
        module.set_device(device)
    return device


def join_group(backend: str, store: str, rank: int, ranks: int) -> None:
    """The ranks meet through a file, and talk over loopback only."""
    for library in ("GLOO", "NCCL", "MCCL", backend.upper()):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
    os.environ.update(NCCL_IB_DISABLE="1", VLLM_HOST_IP="127.0.0.1")
    dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)


@functools.cache
def _noise(dtype: Any) -> Any:
    # Repeating a pool is much faster than drawing each number. Its length is prime, so that rows differ.
    return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(dtype)


def tensors(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def strided(tensor: Any, device: Any) -> Any:
    """The same values as a slice of a fused projection would hold them: with a gap after each token."""
    # Attention takes [batch, head, token, size], of which the tokens are outermost in memory.
    token_axis = 2 if tensor.dim() == 4 else 0
    by_token = tensor.movedim(token_axis, 0)
    row = by_token[0].numel()
    wide = torch.zeros(len(by_token), row + ROW_GAP, dtype=tensor.dtype)
    view = wide[:, :row].view(by_token.shape).copy_(by_token).movedim(0, token_axis)
    return wide.to(device).as_strided(view.shape, view.stride())


class Case:
    """`spec` holds a catalogue entry's Python snippets, with the sizes and the dtype to use."""

    def __init__(self, spec: dict[str, Any], device: Any, rank: int = 0, ranks: int = 1) -> None:
        self.spec, self.device, self.dtype = spec, device, getattr(torch, spec["dtype"])
        self._seeds = itertools.count(100)
        self._expected: Any = None
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        self.names = {"torch": torch, "F": torch.nn.functional, "dist": dist, "math": math, **spec["sizes"]}
        self.names.update(device=device, dtype=self.dtype, rank=rank, ranks=ranks)
        self.names.update(randn=self.randn, blank=self.blank)
        if spec["operator"]:
            self.names["op"] = find_operator(spec["operator"])
        exec(spec["helpers"], self.names)
        exec(spec["setup"], self.names)
        self.inputs = {name: value for name, value in self.names.items() if isinstance(value, torch.Tensor)}

    def randn(self, *shape: int, seed: int | None = None) -> Any:
        pool, count = _noise(self.dtype), math.prod(shape)
        pool = pool.roll(7919 * (next(self._seeds) if seed is None else seed))
        return pool.repeat(count // len(pool) + 1)[:count].view(shape)

    def blank(self, *shape: int, dtype: Any = None) -> Any:
        """An output. It starts as NaN, so that a kernel that writes nothing is caught."""
        return torch.full(shape, math.nan, dtype=self.dtype).to(dtype or self.dtype)

    def place(self, layout: str) -> dict[str, Any]:
        """The names that `call` sees, with fresh copies of the inputs on the device."""
        scope = dict(self.names)
        for name, tensor in self.inputs.items():
            if layout == "strided" and name in self.spec["strided"]:
                scope[name] = strided(tensor, self.device)
            else:
                scope[name] = tensor.to("cpu" if name in self.spec["host"] else self.device, copy=True)
        exec(self.spec["prepare"], scope)
        scope["run"] = eval(f"lambda: (\n{self.spec['call']}\n)", scope)
        return scope

    def describe(self, scope: dict[str, Any]) -> list[str]:
        return [
            f"{name}: {list(scope[name].shape)} {scope[name].dtype}, strides {list(scope[name].stride())}"
            for name in self.inputs
        ]

    def synchronize(self) -> None:
        getattr(getattr(torch, self.device.type, None), "synchronize", lambda: None)()

    def _widen(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._widen(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        wider = torch.float64 if self.dtype == torch.float32 else torch.float32
        return value.cpu().to(wider if value.is_floating_point() else value.dtype, copy=True)

    def _on_host(self, expression: str, scope: dict[str, Any]) -> list[Any]:
        used = {name: self._widen(scope[name]) for name in scope.keys() & re.findall(r"\w+", expression)}
        found = eval(f"(\n{expression}\n)", {**scope, **used})
        return [torch.as_tensor(part) for part in (found if isinstance(found, (list, tuple)) else [found])]

    def expected(self) -> list[Any]:
        if self._expected is None:
            self._expected = self._on_host(self.spec["reference"], self.names)
        return list(self._expected)

    def mismatch(self, scope: dict[str, Any], value: Any) -> str:
        """How the result differs from the reference, or "" if it agrees."""
        results, expected = self._on_host(self.spec["result"], {**scope, "value": value}), self.expected()
        if len(results) != len(expected):
            return f"{len(results)} results where the reference has {len(expected)}"
        tolerance = self.spec["tolerance"]
        for got, want in zip(results, expected, strict=True):
            if problem := differ(
                got, want, TOLERANCES[self.spec["dtype"]] if tolerance is None else tolerance
            ):
                return problem
        return ""


def scale(want: Any) -> Any:
    """For relative errors: each value plus its row's typical size, as sums near zero keep their terms' error."""
    typical = torch.linalg.vector_norm(want, dim=-1, keepdim=True) / math.sqrt(want.shape[-1])
    return want.abs().add_(typical)


def differ(got: Any, want: Any, tolerance: float) -> str:
    if got.shape != want.shape:
        return f"shape {list(got.shape)} where the reference has {list(want.shape)}"
    got, want = torch.atleast_1d(got, want)
    if tolerance and want.is_floating_point():
        close = (got - want).abs_() <= scale(want).mul_(tolerance)
    else:
        close = got == want
    if close.all():
        return ""
    first = int(close.flatten().byte().argmin())
    return (
        f"{close.numel() - int(close.sum())} of {close.numel()} values differ; "
        f"value {first} is {float(got.flatten()[first]):.5g}, not {float(want.flatten()[first]):.5g}"
    )


def best_time(case: Case, scope: dict[str, Any]) -> float:
    """Seconds a call: the best of several batches, since whatever disturbs a timing lengthens it."""

    def batch(calls: int) -> float:
        case.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            scope["run"]()
        case.synchronize()
        return (time.perf_counter() - start) / calls

    once = batch(1)
    # The ranks of a group must all make the same number of calls.
    if case.spec["group"]:
        return min(batch(3) for _ in range(5))
    calls = max(1, min(200, int(0.004 / once)))
    return min([once] + [batch(calls) for _ in range(min(9, int(0.3 / once)))])


def _reproduce_rank(rank: int, spec: dict[str, Any], store: str) -> None:
    for module in spec["modules"]:
        load(module)
    device = open_device(spec["device"], rank)
    if spec["backend"]:
        join_group(spec["backend"], store, rank, spec["ranks"])
    case = Case(spec, device, rank, spec["ranks"])
    scope = case.place(spec["layout"])
    print(f"torch {torch.__version__} on {device}", *case.describe(scope), spec["call"], sep="\n", flush=True)
    value = scope["run"]()
    case.synchronize()
    if problem := case.mismatch(scope, value):
        sys.exit(f"WRONG: {problem}")
    print(f"right; {best_time(case, scope) * 1e6:.1f} us a call")
    if spec["backend"]:
        dist.destroy_process_group()


def reproduce(spec: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if spec["ranks"] > 1:
            torch.multiprocessing.spawn(_reproduce_rank, (spec, f"{folder}/store"), spec["ranks"])
        else:
            _reproduce_rank(0, spec, f"{folder}/store")

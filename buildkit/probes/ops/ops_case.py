"""Runs one operator on a device, and compares it with its reference on the CPU.

Replays compare tensors by this code too. It imports no other probe, as `ops repro` copies it into a script.
"""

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

_TOLERANCES = {"float64": 1e-7, "float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
_TOLERANCES |= {"float8_e4m3": 0.13, "float8_e5m2": 0.26}
_LEAST_ROW = 32
# A value this far below zero is a mask, and one this many times its row's median an outlier.
_MASK, _OUTLIER = -9000, 4
# Elements between the rows of a strided input. It keeps the alignment that vectorised kernels need.
_ROW_GAP = 64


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
    """Joins the process group, whose ranks meet through a file and talk over loopback only."""
    for library in ("GLOO", "NCCL", "MCCL", backend.upper()):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
    os.environ.update(NCCL_IB_DISABLE="1", VLLM_HOST_IP="127.0.0.1")
    dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)


@functools.cache
def _noise(dtype: Any) -> Any:
    # Repeating a pool is much faster than drawing each number. Its length is prime, so that rows differ.
    return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(dtype)


def _strided(tensor: Any, device: Any) -> Any:
    """The same values as a slice of a fused projection would hold them: with a gap after each token."""
    # Attention takes [batch, head, token, size], of which the tokens are outermost in memory.
    token_axis = 2 if tensor.dim() == 4 else 0
    by_token = tensor.movedim(token_axis, 0)
    row = by_token[0].numel()
    wide = torch.zeros(len(by_token), row + _ROW_GAP, dtype=tensor.dtype)
    view = wide[:, :row].view(by_token.shape).copy_(by_token).movedim(0, token_axis)
    return wide.to(device).as_strided(view.shape, view.stride())


class Case:
    """A catalogue entry made ready to run. `spec` holds its Python snippets, the sizes and the dtype."""

    def __init__(self, spec: dict[str, Any], device: Any, rank: int = 0, ranks: int = 1) -> None:
        self.spec, self.device, self.dtype = spec, device, getattr(torch, spec["dtype"])
        self._seeds = itertools.count(100)
        self._expected: list[Any] | None = None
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
                scope[name] = _strided(tensor, self.device)
            else:
                scope[name] = tensor.to("cpu" if name in self.spec["host"] else self.device, copy=True)
        exec(self.spec["prepare"], scope)
        scope["run"] = eval(f"lambda: (\n{self.spec['call']}\n)", scope)
        return scope

    def describe(self, scope: dict[str, Any]) -> list[str]:
        inputs = ((name, scope[name]) for name in self.inputs)
        return [f"{name}: {list(t.shape)} {t.dtype}, strides {list(t.stride())}" for name, t in inputs]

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
        return self._expected

    def mismatch(self, scope: dict[str, Any], value: Any) -> str:
        """How the result differs from the reference, or "" if it agrees."""
        results, expected = self._on_host(self.spec["result"], {**scope, "value": value}), self.expected()
        if len(results) != len(expected):
            return f"{len(results)} results where the reference has {len(expected)}"
        problems = (self._difference(got, want) for got, want in zip(results, expected))  # noqa: B905
        return next(filter(None, problems), "")

    def _difference(self, got: Any, want: Any) -> str:
        if shapes := other_form(got, want, by_type=False):
            return f"shape {shapes}"
        tolerance = tolerance_for(self.dtype, self.spec["tolerance"])
        if tolerance and want.is_floating_point() and want.numel():
            errors, _ = relative_errors(got, want, self.dtype)
            # An output starts as NaN, so one in the reference proves nothing.
            bad = (errors.abs_() > tolerance).flatten() | want.isnan().flatten()
        else:
            bad = (got != want).flatten()
        if not bad.any():
            return ""
        first = int(bad.byte().argmax())
        ours, theirs = (float(each.flatten()[first]) for each in (got, want))
        return f"{int(bad.sum())} of {len(bad)} values differ; value {first} is {ours:.5g}, not {theirs:.5g}"


def other_form(got: Any, want: Any, *, by_type: bool = True) -> str:
    """How two tensors differ in shape or type, or "" if they do not."""
    ours, theirs = (f"{tuple(t.shape)} {t.dtype}" if by_type else tuple(t.shape) for t in (got, want))
    return f"{ours}, not {theirs}" if ours != theirs else ""


def tolerance_for(dtype: Any, given: float | None) -> float:
    """The largest relative error that passes for rounding in this type, unless one is given."""
    usual = (value for name, value in _TOLERANCES.items() if str(dtype).startswith(f"torch.{name}"))
    return next(usual, 0) if given is None else given


def relative_errors(got: Any, want: Any, dtype: Any) -> tuple[Any, Any]:
    """The errors of a result that was rounded to `dtype`, and the wanted values, in rows and on one scale.

    That is each value plus the typical size of its row, as sums near zero keep their terms' error.
    A NaN or an infinity has no error against its like, and an infinite one against anything else.
    """
    wider = torch.float32 if want.is_floating_point() and want.element_size() <= 4 else torch.float64
    limits = torch.finfo(dtype if dtype.is_floating_point else wider)
    ours, theirs = (_as_rows(each.to(wider)) for each in (got, want))
    scale = theirs.abs().nan_to_num_(0, 0).add_(_typical(theirs, limits.max))
    # Below the least normal number, a step is as large as it is there.
    scale.clamp_(limits.tiny, torch.finfo(wider).max)
    errors = (ours - theirs).div_(scale).nan_to_num_(math.inf, math.inf, math.inf)
    return errors.masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0), theirs / scale


def _as_rows(tensor: Any) -> Any:
    """A tensor as a matrix. A row that is too short to have a typical size is joined with its neighbours."""
    width = 1
    for size in reversed(tensor.shape):
        width *= size if width < _LEAST_ROW else 1
    return tensor.reshape(-1, width)


def _typical(rows: Any, largest: float) -> Any:
    """Each row's RMS, without its masks and its zeros, and with its outliers cut down."""
    sizes = rows.abs()
    sizes.masked_fill_((rows == 0) | (rows <= _MASK) | (sizes > largest / 2), math.nan)
    median = sizes.nanmedian(-1, keepdim=True).values
    squares = sizes.div_(median).clamp_(max=_OUTLIER).square_()
    return (squares.nanmean(-1, keepdim=True).sqrt_() * median).nan_to_num_(0)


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

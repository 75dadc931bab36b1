"""Watches one call of an operator: where the dispatcher sends it, what it launches, what it allocates."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

# What torch's own CPU fallback calls, even when a vendor registers it as an operator's kernel.
_FALLBACK_STEPS = {"aten::_to_cpu", "aten::_copy_from_and_resize"}
_NO_WORK = re.compile(r"aten::(empty|new_empty|_unsafe_view|_reshape_alias|resize_|scalar_tensor|lift_fresh)")


def registration(operator: str, key: str) -> str:
    """The dispatcher's tag, such as `kernel` or `backend fallback`; else `none`, or `undefined`."""
    if not torch._C._dispatch_has_kernel(operator):
        return "undefined"
    line = re.search(rf"^{key}: .*\[([^\]]+)\]$", torch._C._dispatch_dump_table(operator), re.MULTILINE)
    return line[1] if line else "none"


def _falls_back(operator: str, key: str) -> bool:
    tag = registration(operator, key)
    # A structured operator looks composite on every backend; its `.out` overload does the work.
    if tag == "default backend kernel":
        name, _, overload = operator.partition(".")
        outs = (f"{name.removesuffix('_')}.{out}" for out in (f"{overload}_out", "out"))
        tags = (registration(out, key) for out in outs)
        tag = next((each for each in tags if each != "undefined"), "")
    return tag == "backend fallback"


class Mode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes seconds.


class _Recorder(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.reached: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and not _NO_WORK.match(func.name()):
            self.reached.append(func.name())
        return func(*args, **(kwargs or {}))


def dispatched(run: Callable[[], Any], key: str) -> dict[str, Any]:
    """The operators that the call comes down to, once composite ones are taken apart."""
    with _Recorder() as recorder:
        run()
    fallbacks = {name for name in recorder.reached if _falls_back(name, key)}
    return {"reached": recorder.reached, "fallbacks": sorted(fallbacks)}


def profiled(run: Callable[[], Any], synchronize: Callable[[], None], device: Any) -> dict[str, Any]:
    """The kernels launched, whether data went through the host, and the most memory held at once."""
    # torch.profiler wraps this one, and imports torch's compiler, which takes seconds.
    traced = device.type if device.type != "cpu" and len(torch.profiler.supported_activities()) > 1 else None
    with profile(use_device=traced, use_kineto=True, profile_memory=True) as profiler:
        run()
        synchronize()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    memory = (event for event in events if event.name() == "[memory]")
    changes = [e.nbytes() for e in memory if (e.device_type().name == "CPU") == (device.type == "cpu")]
    work = (event for event in events if event.name() != "[memory]" and not event.is_user_annotation())
    on_device = [event for event in work if event.device_type().name != "CPU"]
    # Without an event, only torch's own allocators are known to have allocated nothing.
    is_known = changes or device.type in ("cpu", "cuda")
    round_trip = all(any(way in event.name() for event in on_device) for way in ("DtoH", "HtoD"))
    return {
        "kernels": [event.name() for event in on_device if not event.name().startswith("Memset")],
        "kernel_seconds": sum(event.duration_ns() for event in on_device) / 1e9 or None,
        "through_host": round_trip or any(event.name() in _FALLBACK_STEPS for event in events),
        "held": max(itertools.accumulate(changes, initial=0)) if is_known else None,
    }

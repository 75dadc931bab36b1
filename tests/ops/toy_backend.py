"""A PrivateUse1 device called `toy`, whose memory is the host's, with faults planted on request.

TOY_FAULTS names them, as `operator=fault` words. A fault is missing, fallback, warns, wrong, idle, crash,
hang, slow, dense (it ignores strides), picky (it refuses them), or poison (it kills the next operator).
"""

import ctypes
import functools
import os
import time
import types
import warnings

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

FAULTS = dict(word.split("=") for word in os.environ.get("TOY_FAULTS", "").split())
COMPUTED = [
    "add.out",
    "mm",
    "bmm",
    "silu.out",
    "gelu.out",
    "sigmoid.out",
    "relu",
    "_softmax.out",
    "index_select",
]
CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
aten = torch.ops.aten
poisoned = []


class Toy(_DummyBackendModule):
    def device_count(self):
        return 2

    def get_device_properties(self, index):
        return types.SimpleNamespace(name="Toy T100-X", total_memory=16 * 2**30)


def seen_as(device, tensor):
    """The same memory, as a tensor of the other device."""
    memory = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(device), memory.nbytes()
    )
    alias.owner = memory
    seen = (
        torch.empty(0, dtype=tensor.dtype)
        if device == "cpu"
        else torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    )
    place = (alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, seen, *place)


def host(value):
    return seen_as("cpu", value) if isinstance(value, torch.Tensor) and value.device.type == "toy" else value


def compute(op, *args, **kwargs):
    result = op(*tree_map(host, args), **tree_map(host, kwargs))
    return kwargs["out"] if "out" in kwargs else seen_as("toy:0", result)


def kernel(op, name, x, *args, **kwargs):
    fault = FAULTS.get(name)
    if fault == "crash" or set(poisoned) - {name}:
        ctypes.string_at(0)
    if fault == "poison":
        poisoned.append(name)
    if fault == "warns":
        warnings.warn(f"The operator {name} will fall back to run on the CPU.", stacklevel=1)
    if fault == "picky" and not x.is_contiguous():
        raise RuntimeError("the input must be contiguous")
    if fault == "idle":
        return kwargs["out"]
    time.sleep({"hang": 600, "slow": 0.1}.get(fault, 0))
    if fault == "dense":
        x = x.as_strided(x.shape, (x.shape[1], 1))
    result = compute(op, x, *args, **kwargs)
    if fault == "wrong":
        host(result)[-1, -1] += 1
    return result


def catch_all(op, *args, **kwargs):
    if FAULTS.get(op.name().removeprefix("aten::")) != "fallback":
        raise NotImplementedError(f"{op.name()} is not currently implemented for the toy device")
    return compute(op, *args, **kwargs)


def copy(source, target, non_blocking=False):
    host(target).copy_(host(source))
    return target


_setup_privateuseone_for_python_backend("toy", Toy())
kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
kernels.impl(
    "empty.memory_format", lambda size, dtype=None, **_: seen_as("toy:0", torch.empty(size, dtype=dtype))
)
kernels.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: seen_as("toy:0", torch.empty_strided(size, stride, dtype=dtype)),
)
kernels.impl("as_strided", lambda *args: aten.as_strided.default.redispatch(CPU, *args))
kernels.impl("_copy_from", copy)
for name in COMPUTED:
    if FAULTS.get(name) not in ("missing", "fallback"):
        packet, _, overload = name.partition(".")
        kernels.impl(
            name, functools.partial(kernel, getattr(getattr(aten, packet), overload or "default"), name)
        )
if "fallback" in FAULTS.values():
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(catch_all, "PrivateUse1")

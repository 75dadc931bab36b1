"""Puts a recorded call's tensors between guard bands, and so too those that the op allocates."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

if TYPE_CHECKING:
    from buildkit.probes.ops import ops_calls
else:
    import ops_calls

GUARD = 1 << 16
# As NaN in every floating-point type.
POISON = 0xFF
_ALLOCATES = re.compile(r"aten::(new_)?(empty|zeros|ones|full)")
_verified: set[str] = set()


class Damaged(Exception):
    pass


class View(NamedTuple):
    """A tensor among the arguments. `offset` is in bytes, from the start of its buffer."""

    name: str
    argument: str
    buffer: int
    offset: int
    shape: list[int]
    strides: list[int]
    dtype: Any

    @property
    def end(self) -> int:
        return self.offset + ops_calls.extent(self.shape, self.strides, self.dtype.itemsize)

    def of(self, buffers: list[Any]) -> Any:
        tensor = torch.empty(0, dtype=self.dtype, device=buffers[self.buffer].device)
        return tensor.set_(
            buffers[self.buffer].untyped_storage(),
            self.offset // self.dtype.itemsize,
            self.shape,
            self.strides,
        )

    def bytes_in(self, buffers: list[Any]) -> Any:
        """Also of buffers that hold a flag for each byte."""
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return buffers[self.buffer].as_strided([*self.shape, size], [*strides, 1], self.offset)


def _guard(size: int, seed: int) -> Any:
    """Random, and a small finite number in every type: copying it, or computing with it, changes it."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0x30, 0x42, (size,), dtype=torch.uint8, generator=generator)


class Placed:
    """`start` holds each buffer's bytes as they are before a call."""

    def __init__(self, call: dict[str, Any], folder: str, device: Any) -> None:
        self.device, self._spans = device, call["spans"]
        self.start = [self._read(number, folder) for number in range(len(self._spans))]
        self.buffers = [each.clone() for each in self.start]
        self.views: list[View] = []
        self.arguments = {
            name: ops_calls.decoded(value, functools.partial(self._tensor, name, isinstance(value, list)))
            for name, value in call["arguments"].items()
        }

    def reset(self) -> None:
        for number, buffer in enumerate(self.buffers):
            buffer.copy_(self.start[number])

    def _read(self, number: int, folder: str) -> Any:
        span = self._spans[number]
        lead, path = GUARD + span["alignment"], os.path.join(folder, span["file"])
        host = torch.empty(lead + span["size"] + GUARD, dtype=torch.uint8)
        host[:lead], host[-GUARD:] = _guard(lead, 2 * number), _guard(GUARD, 2 * number + 1)
        content = ops_calls.bytes_of(host[lead:-GUARD])
        with open(path, "rb") as stream:
            count = stream.readinto(content)
        if count != span["size"] or not (
            path in _verified or hashlib.sha256(content).hexdigest() == span["file"]
        ):
            raise Damaged(path)
        _verified.add(path)
        return host if span["device"] == "cpu" else host.to(self.device)

    def _tensor(self, argument: str, is_listed: bool, entry: dict[str, Any]) -> Any:
        name = (
            f"{argument}[{sum(view.argument == argument for view in self.views)}]" if is_listed else argument
        )
        offset = GUARD + self._spans[entry["span"]]["alignment"] + entry["offset"]
        dtype = ops_calls.named(entry["dtype"])
        self.views.append(
            View(name, argument, entry["span"], offset, entry["shape"], entry["strides"], dtype)
        )
        return self.views[-1].of(self.buffers)


class GuardedAllocations(TorchDispatchMode):  # type: ignore[misc]
    """An allocator would hand one build the memory that still holds the other's answer."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[Any, Any, list[int]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if (
            not _ALLOCATES.match(func.name())
            or func._schema.is_mutable
            or not made.numel()
            or made.is_pinned()
        ):
            return made
        size = made.untyped_storage().nbytes()
        buffer = torch.full((size + 2 * GUARD,), POISON, dtype=torch.uint8, device=made.device)
        guard = _guard(GUARD, 1000 + len(self._made)).to(made.device)
        buffer[:GUARD], buffer[-GUARD:] = guard, guard
        self._made.append((buffer, guard, list(made.shape)))
        moved = made.new_empty(0).set_(
            buffer.untyped_storage()[GUARD : GUARD + size], 0, made.shape, made.stride()
        )
        return moved if "empty" in func.name() else moved.copy_(made)

    def overrun(self) -> str:
        for buffer, guard, shape in self._made:
            for place, band in (("past the end", buffer[-GUARD:]), ("before the start", buffer[:GUARD])):
                if not torch.equal(band, guard):
                    return f"it wrote {place} of a tensor of {tuple(shape)} that it allocated"
        return ""

"""Puts a recorded call's tensors between guard bands, and so too those that the op allocates."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from typing import Any, NamedTuple

import ops_calls
import ops_watch
import replay_judge
import torch

GUARD = 1 << 16
# As NaN in every floating-point type.
POISON = 0xFF
_ALLOCATES = re.compile(r"aten::(new_)?(empty|zeros|ones|full)")
_MOST_KEPT_BYTES = 2 << 30
_verified: set[str] = set()


class Damaged(Exception):
    """A file of the recording does not hold what its name says."""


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

    def of(self, buffers: Any) -> Any:
        storage = buffers[self.buffer].untyped_storage()
        return ops_calls.tensor_at(storage, self.offset, self.shape, self.strides, self.dtype)

    def bytes_in(self, buffers: Any) -> Any:
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return buffers[self.buffer].as_strided([*self.shape, size], [*strides, 1], self.offset)


@functools.lru_cache(256)
def _guard(size: int, seed: int) -> Any:
    """A guard band: random, and small and finite in every type, so that a copy or a sum changes it."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0x30, 0x42, (size,), dtype=torch.uint8, generator=generator)


class Placed:
    """A recorded call's arguments on the device. `start` holds each buffer's bytes from before a call."""

    def __init__(self, call: dict[str, Any], folder: str, device: Any) -> None:
        self.device, self.spans = device, call["spans"]
        self.start = [self._read(number, folder) for number in range(len(self.spans))]
        self.buffers = [each.clone() for each in self.start]
        self._sums_at_first = self._sums()
        self.views: list[View] = []
        # What A gives for it, once that is known; and which A, under which config.
        self.expected: Any = None
        self.study: str | None = None
        self.arguments = {
            name: ops_calls.decoded(value, functools.partial(self._tensor, name, _holds_several(value)))
            for name, value in call["arguments"].items()
        }

    def reset(self) -> None:
        for number, buffer in enumerate(self.buffers):
            buffer.copy_(self.start[number])

    def is_intact(self) -> bool:
        """Whether the recorded bytes are as they were read. A kernel of another call may have strayed into them."""
        return self._sums() == self._sums_at_first

    def _sums(self) -> list[int]:
        return [int(each[: len(each) // 8 * 8].view(torch.int64).sum()) for each in self.start]

    def put_back(self, views: list[View]) -> None:
        """Undoes what was written to these, so that any other change stands out."""
        for view in views:
            now, before = view.bytes_in(self.buffers), view.bytes_in(self.start)
            # Of an expanded tensor, each element is there once.
            once = tuple(slice(None) if stride else slice(0, 1) for stride in now.stride())
            now[once].copy_(before[once])

    def alter(self) -> None:
        """Halves all numbers that are no indices, in place."""
        for view in self.views:
            tensor, start = view.of(self.buffers), view.of(self.start)
            wider = torch.float64 if view.dtype == torch.float64 else torch.float32
            if 0 not in view.strides and (view.dtype.is_floating_point or view.dtype == torch.int8):
                for part in replay_judge.parts(tensor):
                    tensor[part].copy_(start[part].to(wider) / 2)

    def apart(self, value: Any) -> Any:
        """A copy of what an op has returned, which the next run cannot change."""
        if not torch.is_tensor(value) or value.layout != torch.strided:
            return value
        # It may be one of its arguments, or a buffer that the op keeps.
        size = ops_calls.extent(list(value.shape), list(value.stride()), 1)
        return value.as_strided([size], [1]).clone().as_strided(value.shape, value.stride())

    def _read(self, number: int, folder: str) -> Any:
        """A span's recorded bytes on its device, between two guard bands."""
        span = self.spans[number]
        lead, size, path = GUARD + span["alignment"], span["size"], os.path.join(folder, span["file"])
        kept = torch.empty(span["period"] or size, dtype=torch.uint8)
        content = ops_calls.bytes_of(kept)
        if not os.path.exists(path):
            raise Damaged(path)
        with open(path, "rb") as stream:
            count = stream.readinto(content)
        is_intact = path in _verified or hashlib.sha256(content).hexdigest() == span["file"]
        if count != len(kept) or not is_intact:
            raise Damaged(path)
        _verified.add(path)
        device = "cpu" if span["device"] == "cpu" else self.device
        buffer = torch.empty(lead + size + GUARD, dtype=torch.uint8, device=device)
        buffer[:lead], buffer[-GUARD:] = _guard(lead, 2 * number), _guard(GUARD, 2 * number + 1)
        data, filled = buffer[lead:-GUARD], min(len(kept), size)
        data[:filled] = kept[:filled]
        while filled < size:  # A sample is repeated.
            more = min(filled, size - filled)
            data[filled : filled + more] = data[:more]
            filled += more
        return buffer

    def _tensor(self, argument: str, is_listed: bool, entry: dict[str, Any]) -> Any:
        index = sum(view.argument == argument for view in self.views)
        name = f"{argument}[{index}]" if is_listed else argument
        offset = GUARD + self.spans[entry["span"]]["alignment"] + entry["offset"]
        dtype = ops_calls.named(entry["dtype"])
        view = View(name, argument, entry["span"], offset, entry["shape"], entry["strides"], dtype)
        self.views.append(view)
        return view.of(self.buffers).requires_grad_(entry.get("requires_grad", False))


def _holds_several(value: Any) -> bool:
    return isinstance(value, list) or len(list(ops_calls.entries_in(value))) > 1


class KeptCalls:
    """Calls that stay on the device from one replay to the next, as far as they take little of it."""

    def __init__(self) -> None:
        self._calls: dict[str, Placed] = {}

    def placed(self, call: dict[str, Any], folder: str, device: Any, *, keep: bool) -> Placed:
        key = json.dumps(call)
        if key in self._calls and self._calls[key].is_intact():
            return self._calls[key]
        if key in self._calls or 2 * _bytes_for(call["spans"]) > _free_bytes(device):
            self._calls = {}
        getattr(getattr(torch, device.type), "empty_cache", int)()
        placed = Placed(call, folder, device)
        if keep and self.has_room(call, device):
            self._calls[key] = placed
        return placed

    def has_room(self, call: dict[str, Any], device: Any) -> bool:
        kept = [span for placed in self._calls.values() for span in placed.spans]
        return _bytes_for([*kept, *call["spans"]]) <= min(_MOST_KEPT_BYTES, _free_bytes(device) // 4)

    def forget_results(self) -> None:
        for placed in self._calls.values():
            placed.study = placed.expected = None


def _bytes_for(spans: list[dict[str, Any]]) -> int:
    """The memory that judging takes for these: as recorded, as the op leaves them, and as A left them."""
    return int(3 * sum(span["size"] + 2 * GUARD for span in spans))


def _free_bytes(device: Any) -> int:
    if ask := getattr(getattr(torch, device.type), "mem_get_info", None):
        return int(ask()[0])
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class GuardedAllocations(ops_watch.Mode):
    """Poisons and guards what an op allocates, which could otherwise hold the other build's answer."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[Any, Any, list[int]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        allocates = _ALLOCATES.match(func.name()) and not func._schema.is_mutable
        if not allocates or not made.numel() or made.is_pinned():
            return made
        size = made.untyped_storage().nbytes()
        buffer = torch.full((size + 2 * GUARD,), POISON, dtype=torch.uint8, device=made.device)
        guard = _guard(GUARD, 1000 + len(self._made)).to(made.device)
        buffer[:GUARD], buffer[-GUARD:] = guard, guard
        self._made.append((buffer, guard, list(made.shape)))
        inside = buffer.untyped_storage()[GUARD : GUARD + size]
        moved = made.new_empty(0).set_(inside, 0, made.shape, made.stride())
        return moved if "empty" in func.name() else moved.copy_(made)

    def overrun(self) -> str:
        for buffer, guard, shape in self._made:
            for place, band in (("past the end", buffer[-GUARD:]), ("before the start", buffer[:GUARD])):
                if not torch.equal(band, guard):
                    return f"it wrote {place} of a tensor of {tuple(shape)} that it allocated"
        return ""

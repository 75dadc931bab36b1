"""Writes the data of recorded calls: only what is better than before, once, and within the limit."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ops_calls
import torch

# As parts of the limit: the largest tensor that is kept whole, and the sample that stands for a larger one.
_WHOLE, _SAMPLE = 16, 64
# One call may take this part of the room that is left, so that there is always some for another op.
_SHARE = 4
_SMALL_BYTES = 1 << 16
_LEAST_ROW_BYTES = 256
_INDICES = (torch.int32, torch.int64)
_Entry = dict[str, Any]


class Call(NamedTuple):
    """A call as `ops_calls.describe` gives it. Its data is still in the program's memory."""

    op: str
    arguments: dict[str, Any]
    spans: list[ops_calls.Span]
    # The arguments that the schema says are written.
    written: set[str]
    # Why it cannot be stored, if so.
    lacks: str = ""
    function: ops_calls.Schemaless | None = None

    def tensors(self) -> list[tuple[str, int, Any]]:
        """The tensors that are not empty, each with its argument and the number of its span."""
        found = []
        for name, value in self.arguments.items():
            for entry in ops_calls.entries_in(value):
                span, dtype = self.spans[entry["span"]], ops_calls.named(entry["dtype"])
                offset = span.start + entry["offset"]
                tensor = ops_calls.tensor_at(span.storage, offset, entry["shape"], entry["strides"], dtype)
                found += [(name, entry["span"], tensor)] if tensor.numel() else []
        return found


def described(op: Any, args: Any, kwargs: Any) -> Call:
    written, function = ops_calls.written_by(op), op if isinstance(op, ops_calls.Schemaless) else None
    try:
        arguments, spans = ops_calls.describe(None if function else op._schema, args, kwargs)
    except ops_calls.Unsupported as error:
        return Call(op.name(), {}, [], written, str(error), function)
    return Call(op.name(), arguments, spans, written, function.lacks if function else "", function)


class Keeper:
    """Writes calls to a folder that processes share. It holds no lock while it waits for a device."""

    def __init__(self, folder: str, limit: float) -> None:
        self._folder, self._limit = folder, int(limit)

    def keep_lacking(self, name: str, call: Call, reason: str) -> None:
        """Keeps a call without its data, unless one of that name is kept already."""
        if not self._kept(name):
            self._write(name, call, list(map(ops_calls.span_entry, call.spans)), call.lacks or reason, [])

    def undoing(self, name: str) -> Callable[[], None]:
        """A function that puts back the call that is kept now, or none."""
        path, kept = self._path(name), self._kept(name)
        return lambda: _replace(path, json.dumps(kept).encode()) if kept else os.unlink(path)

    def keep_if_better(self, name: str, call: Call) -> list[int]:
        """Keeps a call that beats the kept one. Returns its score: variety of inputs, of all, largest index."""
        try:
            return self._keep_if_better(name, call)
        except (OSError, RuntimeError) as error:
            self.keep_lacking(name, call, str(error).partition("\n")[0])
            return []

    def _keep_if_better(self, name: str, call: Call) -> list[int]:
        tensors = call.tensors()
        varieties = [(argument, span, ops_calls.variety(each)) for argument, span, each in tensors]
        indices = (t for argument, _, t in tensors if t.dtype in _INDICES and argument not in call.written)
        score = [
            sum(variety - ops_calls.VARIED for name, _, variety in varieties if name not in call.written),
            sum(variety for _, _, variety in varieties),
            sum(max(int(each.max()), 0).bit_length() for each in indices),
        ]
        if call.lacks:
            self.keep_lacking(name, call, call.lacks)
        elif score > self._kept(name).get("score", []):
            varied = {span for _, span, variety in varieties if variety == ops_calls.VARIED}
            spans = self._saved(call, varied, [(span, each) for _, span, each in tensors])
            if spans is None:
                reason = f"it would pass the limit of {self._limit / 1e9:g} GB (see --limit and --op)"
                self.keep_lacking(name, call, reason)
            else:
                self._write(name, call, spans, "", score)
        return score

    def _saved(self, call: Call, varied: set[int], tensors: list[tuple[int, Any]]) -> list[_Entry] | None:
        """Writes the spans' data and returns their entries. If it does not fit, smaller samples are tried."""
        largest = dict(sorted(tensors, key=lambda pair: pair[1].numel()))
        whole, sample = self._limit // _WHOLE, self._limit // _SAMPLE
        while sample >= _LEAST_ROW_BYTES:
            contents = []
            for number, span in enumerate(call.spans):
                content, tensor = ops_calls.bytes_in(span), largest.get(number)
                most = whole if number in varied else min(whole, _SMALL_BYTES)
                if tensor is not None and len(content) > most:
                    # Indices that repeat would make writes collide.
                    is_index = number in varied and tensor.dtype in _INDICES
                    if not is_index or len(content) > self._limit // _WHOLE:
                        content = _sampled(content, tensor, min(most, sample))
                contents.append(content.cpu())
            names = [hashlib.sha256(ops_calls.bytes_of(each)).hexdigest() for each in contents]
            paths = {f"{self._folder}/data/{name}": contents[number] for number, name in enumerate(names)}
            new = {path: content for path, content in paths.items() if not os.path.exists(path)}
            if self._reserve(sum(map(len, new.values()))):
                for path, content in new.items():
                    _replace(path, ops_calls.bytes_of(content))
                kept = [{"file": names[number], "period": len(each)} for number, each in enumerate(contents)]
                return [ops_calls.span_entry(span) | kept[number] for number, span in enumerate(call.spans)]
            whole = sample = min(sample, max(map(len, contents))) // 4
        return None

    def _reserve(self, size: int) -> bool:
        with open(os.open(f"{self._folder}/used", os.O_RDWR | os.O_CREAT), "r+") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            used = int(stream.read() or 0)
            if size > (self._limit - used) // _SHARE:
                return False
            stream.seek(0)
            stream.write(str(used + size))
        return True

    def _path(self, name: str) -> str:
        return f"{self._folder}/calls/{name}.json"

    def _kept(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError), open(self._path(name)) as stream:
            return dict(json.load(stream))
        return {}

    def _write(self, name: str, call: Call, spans: list[_Entry], lacks: str, score: list[int]) -> None:
        fields = {"op": call.op, "arguments": call.arguments, "spans": spans, "lacks": lacks, "score": score}
        if call.function:
            fields |= {"positional": call.function.positional, "is_launcher": call.function.is_launcher}
            fields["inside"] = call.function.inside
        fields["time"] = self._kept(name).get("time", time.time())
        _replace(self._path(name), json.dumps(fields).encode())


def _sampled(content: Any, tensor: Any, most: int) -> Any:
    """Whole rows of a large tensor, such as the blocks of a KV cache that are in use. A replay repeats them.

    Their number is odd, so that an address which is off by a power of two finds other data.
    """
    strides = (stride * tensor.element_size() for stride in tensor.stride())
    row = max((stride for stride in strides if 0 < stride <= most // 8), default=tensor.element_size())
    row *= -(-min(_LEAST_ROW_BYTES, most // 8) // row)
    rows = content[: len(content) // row * row].view(-1, row)
    used = rows.amax(1).nonzero().flatten()
    if not len(used):
        return rows[0]
    count = min(len(used), max(most // row, 1))
    count -= 1 - count % 2
    return rows[used[torch.arange(count, device=used.device) * (len(used) // count)]].flatten()


def _replace(path: str, content: Any) -> None:
    part = f"{path}.{os.urandom(4).hex()}.part"
    with open(part, "wb") as stream:
        stream.write(content)
    os.replace(part, path)

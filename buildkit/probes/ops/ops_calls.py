"""A call of an op as data: its arguments as JSON, and one file for the bytes that it spans of each storage."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

# Kernels choose vector widths by an address's low bits, so a replay keeps them.
ALIGNMENT = 256
CONSTANT, EQUAL_ROWS, VARIED = range(3)
_MOST_LOOKED_AT = 1 << 18
_ROUNDING_STEPS = {1: 1, 2: 4, 4: 1024, 8: 1024}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class Unsupported(Exception):
    """A call cannot be stored, or not be made with this torch."""


class Span(NamedTuple):
    storage: Any
    start: int
    end: int


class Box(NamedTuple):
    """A value that no schema has, such as a dict or a NumPy array, as its kind and its parts."""

    kind: str
    items: list[Any]


class Schemaless(NamedTuple):
    """A function that is no torch op, as one of its calls was made."""

    op: str
    # How many of the arguments were given without a name; and why they cannot be kept, if so.
    positional: int
    lacks: str
    # Whether it was found by the Triton kernel that it launches.
    is_launcher: bool
    # The recorded function that has called it, if any.
    inside: str

    def name(self) -> str:
        return self.op


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, torch.Tensor):
        yield value


def extent(shape: list[int], strides: list[int], itemsize: int) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * strides[axis] for axis, size in enumerate(shape))
    return 0 if 0 in shape else (last + 1) * itemsize


def tensor_at(storage: Any, offset: int, shape: list[int], strides: list[int], dtype: Any) -> Any:
    """The tensor that starts `offset` bytes into a storage."""
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, offset // dtype.itemsize, shape, strides)


def written_by(op: Any) -> set[str]:
    """The arguments that the op's schema says are written."""
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    return {each.name for each in arguments if each.alias_info and each.alias_info.is_write}


def describe(schema: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[Span]]:
    """The arguments by name. Views of one storage share a span, and so still overlap when they are replayed."""
    named = {schema.arguments[number].name: value for number, value in enumerate(args)} | kwargs
    spans: dict[int, Span] = {}
    for tensor in tensors_in(list(named.values())):
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unsupported("it takes a sparse, nested or quantized tensor")
        storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
        end = start + extent(list(tensor.shape), list(tensor.stride()), tensor.element_size())
        known = spans.get(storage._cdata, Span(storage, start, end))
        spans[storage._cdata] = Span(storage, min(start, known.start), max(end, known.end))

    def tensor_entry(tensor: Any) -> dict[str, Any]:
        key = tensor.untyped_storage()._cdata
        return {
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "span": list(spans).index(key),
            "offset": tensor.storage_offset() * tensor.element_size() - spans[key].start,
            # A launcher may choose its kernel by that. An op's kernel runs below autograd.
            **({"requires_grad": True} if tensor.requires_grad and schema is None else {}),
        }

    return {name: _encoded(value, tensor_entry) for name, value in named.items()}, list(spans.values())


def _encoded(value: Any, tensor_entry: Callable[[Any], dict[str, Any]]) -> Any:
    if isinstance(value, torch.Tensor):
        return tensor_entry(value)
    if isinstance(value, Box):
        return {"box": value.kind, "items": _encoded(value.items, tensor_entry)}
    if isinstance(value, (list, tuple)):
        return [_encoded(item, tensor_entry) for item in value]
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, (float, complex)):  # JSON has no infinity.
        return {"float" if isinstance(value, float) else "complex": repr(value)}
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    raise Unsupported(f"it takes a {type(value).__name__}, which cannot be stored")


def decoded(value: Any, tensor: Callable[[dict[str, Any]], Any]) -> Any:
    if isinstance(value, list):
        return [decoded(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if "shape" in value:
        return tensor(value)
    if "box" in value:
        return Box(value["box"], decoded(value["items"], tensor))
    ((kind, text),) = value.items()
    readers: dict[str, Callable[[str], Any]] = {"float": float, "complex": complex, "device": torch.device}
    return readers.get(kind, named)(text)


def named(name: str) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, _NAMED):
        raise Unsupported(f"this torch has no {name}")
    return found


def span_entry(span: Span) -> dict[str, Any]:
    alignment = (span.storage.data_ptr() + span.start) % ALIGNMENT
    return {"device": span.storage.device.type, "size": span.end - span.start, "alignment": alignment}


def bytes_in(span: Span) -> Any:
    return tensor_at(span.storage, span.start, [span.end - span.start], [1], torch.uint8)


def entries_in(value: Any) -> Iterator[dict[str, Any]]:
    """The tensors of an argument that `describe` has encoded."""
    if isinstance(value, list):
        for item in value:
            yield from entries_in(item)
    elif isinstance(value, dict) and "shape" in value:
        yield value
    elif isinstance(value, dict) and "box" in value:
        yield from entries_in(value["items"])


def bits(tensor: Any) -> Any:
    """The same memory as integers, in which a NaN equals itself."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.element_size()])


def variety(tensor: Any) -> int:
    """How much a tensor's values vary. A service's dummy runs have only CONSTANT and EQUAL_ROWS."""
    values = bits(tensor).squeeze()
    if values.numel() > _MOST_LOOKED_AT:
        values = values[tuple(slice(None, None, size // 16 | 1) for size in values.shape)]
    if tensor.is_floating_point():  # Zeros of either sign are alike, and a product with zeros has both.
        values = values.masked_fill(values << 1 == 0, 0)
    if values.numel() <= 1:
        return VARIED if values.any() else CONSTANT
    if (values == values[(0,) * values.dim()]).all():
        return CONSTANT
    if values.dim() == 1:
        return VARIED
    # A product of equal rows has rows that differ in their rounding.
    rounding = _ROUNDING_STEPS[tensor.element_size()] if tensor.is_floating_point() else 0
    steps = (values.long() - values[0].long()).abs()
    return VARIED if 2 * (steps > rounding).sum() > (steps > 0).sum() else EQUAL_ROWS


def bytes_of(tensor: Any) -> memoryview:
    """The memory of a flat tensor of bytes on the host, without needing numpy."""
    size = len(tensor)
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else bytearray())


@contextlib.contextmanager
def variables(**values: str) -> Iterator[None]:
    """Sets environment variables for the block."""
    before = {name: os.environ[name] for name in values.keys() & os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)

"""The arguments of a function that has no schema, as tensors and plain values; and back again.

Rebuilding a value calls no code that a recording names: a class is only looked up, and its fields are set.
"""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import os
import sys
from collections.abc import Iterator
from typing import Any

import ops_calls
import table_usage
import torch
from ops_calls import Box, Unsupported

_MOST_ITEMS, _MOST_CHARACTERS = 10_000, 1 << 16
_KEPT_AS_THEY_ARE = (torch.Tensor, torch.dtype, torch.layout, torch.memory_format, torch.device)


class Boxer:
    """Turns the arguments of one call into data. Arrays that share memory still do."""

    def __init__(self, *, may_name_files: bool = False) -> None:
        self._may_name_files = may_name_files
        self._storages: dict[int, Any] = {}
        self._count = 0

    def boxed(self, value: Any) -> Any:
        self._count += 1
        if self._count > _MOST_ITEMS:
            raise Unsupported(f"has more than {_MOST_ITEMS:,} items")
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is str:
            return value if self._may_name_files else _text(value)
        if value is None or kind in (bool, int, float, complex) or isinstance(value, _KEPT_AS_THEY_ARE):
            return value
        if kind is list:
            return self._all(value)
        if kind in (tuple, torch.Size):
            return Box(kind.__name__, self._all(value))
        if kind in (dict, table_usage.Table):
            return Box("dict", self._all(part for pair in value.items() for part in pair))
        if kind in (bytes, bytearray):
            content = (
                torch.frombuffer(bytearray(value), dtype=torch.uint8) if value else torch.empty(0).byte()
            )
            return Box(kind.__name__, [content])
        if numpy and kind is numpy.ndarray:
            return Box("ndarray", [self._tensor_of(value)])
        if numpy and isinstance(value, (numpy.number, numpy.bool_)):
            return Box("numpy", [value.dtype.name, value.item()])
        return self._instance(value)

    def _instance(self, value: Any) -> Box:
        kind = type(value)
        if kind.__module__ == "triton.language.core" and kind.__name__ == "dtype":
            return Box("triton", [value.name])
        place = f"{kind.__module__}:{kind.__qualname__}"
        if "<locals>" not in place and kind.__module__ != "__main__":
            if isinstance(value, enum.Enum) and value.name in kind.__members__:
                return Box("enum", [place, value.name])
            if isinstance(value, tuple) and hasattr(kind, "_fields"):
                return Box("namedtuple", [place, *self._all(value)])
            if dataclasses.is_dataclass(kind):
                declared = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(kind)}
                return Box("dataclass", [place, self.boxed(declared | getattr(value, "__dict__", {}))])
        raise Unsupported(f"holds a {kind.__name__}, which cannot be kept as data")

    def _all(self, values: Any) -> list[Any]:
        return [self.boxed(each) for each in values]

    def _tensor_of(self, array: Any) -> Any:
        """A tensor on a NumPy array's memory. Views of one array get one storage."""
        dtype, size = getattr(torch, array.dtype.name, None), array.itemsize
        if not (isinstance(dtype, torch.dtype) and array.dtype.isnative):
            raise Unsupported(f"is an array of {array.dtype}, which cannot be kept as data")
        root = array
        while isinstance(root.base, type(array)):
            root = root.base
        offset = array.ctypes.data - root.ctypes.data
        is_reversed = min(offset, *array.strides, *root.strides, 0) < 0
        if is_reversed or any(each % size for each in (offset, *array.strides)):
            raise Unsupported("is an array that is reversed or not aligned")
        if id(root) not in self._storages:
            length = ops_calls.extent(list(root.shape), list(root.strides), 1) + root.itemsize - 1
            bytes_of_root = (ctypes.c_char * length).from_address(root.ctypes.data) if root.size else None
            memory: Any = bytes_of_root or ctypes.create_string_buffer(1)
            memory.owner = root  # An address alone would not keep the array alive.
            self._storages[id(root)] = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        strides = [each // size for each in array.strides]
        return ops_calls.tensor_at(self._storages[id(root)], offset, list(array.shape), strides, dtype)


def _text(value: str) -> str:
    if len(value) > _MOST_CHARACTERS:
        raise Unsupported(f"has more than {_MOST_CHARACTERS:,} characters")
    if value.startswith(("/", "~/", "../")) or ("\0" not in value and os.path.isfile(value)):
        raise Unsupported("may name a file, to which a replay must not write")
    return value


def unboxed(value: Any) -> Any:
    """The argument as the function takes it. Its containers are new, and its arrays are the tensors' memory."""
    if not isinstance(value, Box):
        return [unboxed(each) for each in value] if isinstance(value, list) else value
    kind, items = value.kind, unboxed(value.items)
    if kind in ("tuple", "Size"):
        return tuple(items) if kind == "tuple" else torch.Size(items)
    if kind == "dict":
        return {items[at]: items[at + 1] for at in range(0, len(items), 2)}
    if kind in ("bytes", "bytearray"):
        content = ops_calls.bytes_of(items[0])
        return bytes(content) if kind == "bytes" else bytearray(content)
    if kind == "ndarray":
        return items[0].numpy()
    if kind == "numpy":
        return __import__("numpy").dtype(items[0]).type(items[1])
    if kind == "triton":
        return __import__("triton.language").language.dtype(items[0])
    return _rebuilt(kind, _loaded_class(items[0]), items[1:])


def _rebuilt(kind: str, found: Any, items: list[Any]) -> Any:
    if kind == "enum" and issubclass(found, enum.Enum):
        return found[items[0]]
    if kind == "namedtuple" and issubclass(found, tuple):
        return tuple.__new__(found, items)
    if kind == "dataclass" and dataclasses.is_dataclass(found):
        instance = object.__new__(found)  # type: ignore[arg-type]
        for name, field in items[0].items():
            object.__setattr__(instance, name, field)
        return instance
    raise Unsupported(f"{found.__name__} is no {kind}")


def _loaded_class(place: str) -> Any:
    module, _, path = place.partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if not isinstance(found, type):
        raise Unsupported(f"the class {place} is not among those that the function's module imports")
    return found


def classes_in(value: Any) -> Iterator[str]:
    """The modules of the classes that a boxed value has instances of."""
    if isinstance(value, Box) and value.kind in ("enum", "namedtuple", "dataclass"):
        yield value.items[0].partition(":")[0]
    for item in value.items if isinstance(value, Box) else value if isinstance(value, list) else ():
        yield from classes_in(item)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values of a boxed value, each with a name that says where it lies."""
    if isinstance(value, Box) and value.kind in ("ndarray", "bytes", "bytearray"):
        yield name, value.items[0]
    elif isinstance(value, Box) and value.kind in ("dict", "dataclass"):
        items = value.items if value.kind == "dict" else value.items[1].items
        for at in range(0, len(items), 2):
            yield from leaves(f"{name}[{items[at]!r}]", items[at + 1])
    elif isinstance(value, Box) and value.kind == "numpy":
        yield name, torch.from_numpy(__import__("numpy").array(unboxed(value)))
    elif isinstance(value, (Box, list)):
        for number, item in enumerate(value.items if isinstance(value, Box) else value):
            yield from leaves(f"{name}[{number}]", item)
    else:
        yield name, value if isinstance(value, (torch.Tensor, bool, int, float, str)) else repr(value)

"""Reads x86-64 unwind data, which `strip` keeps: where functions lie, and what they catch."""

from collections.abc import Iterator
from typing import NamedTuple

from buildkit.base.elf import Elf, fields

_OMITTED = 0xFF


class Frame(NamedTuple):
    """`handlers` is the address of the function's exception table, or 0."""

    start: int
    end: int
    handlers: int


def frames(elf: Elf) -> Iterator[Frame]:
    for section in elf.sections:
        data, offset = elf.content(section) if section.name == ".eh_frame" else memoryview(b""), 0
        while offset + 4 <= len(data) and (length := fields("<I", data, offset)[0]):
            common, distance, size, extra = fields("<IiIB", data, offset + 4)
            if common:
                here = section.address + offset
                (table,) = fields("<i", data, offset + 17) if extra == 4 else (0,)
                start = here + 8 + distance
                yield Frame(start, start + size, here + 17 + table if table else 0)
            offset += 4 + length


def handlers_size(table: memoryview) -> int:
    """An exception table ends with the types that it catches or, if there are none, with its call sites."""
    _, types = fields("<BB", table)
    offset, size, shift = 3 if types == _OMITTED else 2, 0, 0
    while True:
        (byte,) = fields("<B", table, offset)
        offset, size, shift = offset + 1, size | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return offset + size

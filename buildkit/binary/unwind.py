"""Reads x86-64 unwind data, which `strip` keeps: where functions lie, and what they catch."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from buildkit.base.elf import Elf, fields

_OMITTED, _ULEB128 = 0xFF, 0x01


class Frame(NamedTuple):
    start: int
    end: int
    # The address of the function's exception table, or 0.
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


class Handlers(NamedTuple):
    size: int
    # The offsets of the table's pointers to the types that it catches.
    types: range


def handlers(table: memoryview) -> Handlers:
    """Reads an exception table: a header, call sites, the actions that they name, and then any types."""
    cursor = _Cursor(table, 2)
    end = None if fields("<BB", table)[1] == _OMITTED else cursor.number() + cursor.offset
    (site_format,) = cursor.take("<B")
    actions = cursor.number() + cursor.offset
    if end is None:
        return Handlers(actions, range(0))
    # An action leads only to earlier ones, so the last one is named by a call site.
    last = 0
    while cursor.offset < actions:
        for _ in ("start", "length", "landing pad"):
            cursor.number() if site_format == _ULEB128 else cursor.take("<I")
        last = max(last, cursor.number())
    if last:
        cursor.offset = actions + last - 1
        for _ in ("type", "next action"):
            cursor.number()
    return Handlers(end, range(cursor.offset + (end - cursor.offset) % 4, end, 4))


@dataclass
class _Cursor:
    data: memoryview
    offset: int

    def take(self, layout: str) -> tuple[int, ...]:
        self.offset += struct.calcsize(layout)
        return fields(layout, self.data, self.offset - struct.calcsize(layout))

    def number(self) -> int:
        """Reads a LEB128 number: seven bits a byte, the lowest first."""
        (byte,) = self.take("<B")
        return byte if byte < 0x80 else byte & 0x7F | self.number() << 7

"""Hides a record of a precompiled header from clang, which passes over the records that it does not know.

The file is an LLVM bitstream: blocks of records, whose layouts are defined along the way.
"""

import mmap
from collections.abc import Iterator

MAGIC = b"CPCH"
END_BLOCK, ENTER_BLOCK, DEFINE_LAYOUT, PLAIN_RECORD = range(4)
LITERAL, FIXED, VARIABLE, ARRAY, CHARACTER, BLOB = range(6)
# The block that describes the others, and two of its records.
BLOCK_INFO, SET_BLOCK, SET_RECORD_NAME = 0, 1, 3
# The largest code that takes two chunks of six bits, as all from 32 on do.
UNKNOWN_CODE, CODE_BITS = 0b011111_111111, 12

_Field = tuple[int, int]  # Its kind and its size.
_Record = tuple[int, int, list[int]]  # The bit at which its code starts, that code, and its values.


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, len(MAGIC) * 8

    def blocks(self) -> Iterator[tuple[int, Iterator[_Record]]]:
        """The outermost blocks, each with those of its own records that have no layout."""
        while self.at + 64 <= len(self._data) * 8 and self._fixed(2) == ENTER_BLOCK:
            block, width, end = self._enter()
            yield block, self._records(width)
            self.at = end

    def _enter(self) -> tuple[int, int, int]:
        block, width = self._variable(8), self._variable(4)
        self._align()
        words = self._fixed(32)
        return block, width, self.at + words * 32

    def _records(self, width: int) -> Iterator[_Record]:
        layouts: list[list[_Field]] = []
        while (kind := self._fixed(width)) != END_BLOCK:
            if kind == ENTER_BLOCK:
                self.at = self._enter()[2]
            elif kind == DEFINE_LAYOUT:
                layouts.append([self._field() for _ in range(self._variable(5))])
            elif kind == PLAIN_RECORD:
                at, code = self.at, self._variable(6)
                yield at, code, [self._variable(6) for _ in range(self._variable(6))]
            else:
                self._skip(layouts[kind - PLAIN_RECORD - 1])

    def _field(self) -> _Field:
        if self._fixed(1):
            return LITERAL, self._variable(8)
        kind = self._fixed(3)
        return kind, self._variable(5) if kind in (FIXED, VARIABLE) else 6

    def _skip(self, layout: list[_Field]) -> None:
        fields = iter(layout)
        for kind, size in fields:
            if kind in (FIXED, CHARACTER):
                self.at += size
            elif kind == VARIABLE and size:
                self._variable(size)
            elif kind == ARRAY:
                self._skip([next(fields)] * self._variable(6))
            elif kind == BLOB:
                length = self._variable(6)
                self._align()
                self.at += length * 8
                self._align()

    def _fixed(self, bits: int) -> int:
        start, shift = divmod(self.at, 8)
        self.at += bits
        return int.from_bytes(self._data[start : start + 5], "little") >> shift & (1 << bits) - 1

    def _variable(self, bits: int) -> int:
        value, shift, more = 0, 0, 1 << bits - 1
        while (chunk := self._fixed(bits)) & more:
            value, shift = value | (chunk - more) << shift, shift + bits - 1
        return value | chunk << shift

    def _align(self) -> None:
        self.at += -self.at % 32


def hide(path: str, name: bytes) -> None:
    """Hides the record of this name. The file says which code goes with it, or else is left as it is."""
    with open(path, "r+b") as stream, mmap.mmap(stream.fileno(), 0) as data:
        if data[: len(MAGIC)] != MAGIC:
            return
        wanted, described = (-1, -1), -1
        for block, records in _Reader(data).blocks():
            for at, code, values in records if block in (BLOCK_INFO, wanted[0]) else ():
                if (block, code) == (BLOCK_INFO, SET_BLOCK):
                    described = values[0]
                elif (block, code) == (BLOCK_INFO, SET_RECORD_NAME) and values[1:] == list(name):
                    wanted = (described, values[0])
                elif (block, code) == wanted and 32 <= code < 1024:
                    start, shift = divmod(at, 8)
                    mask = (1 << CODE_BITS) - 1 << shift
                    bits = int.from_bytes(data[start : start + 3], "little") & ~mask
                    data[start : start + 3] = (bits | UNKNOWN_CODE << shift).to_bytes(3, "little")
                    break

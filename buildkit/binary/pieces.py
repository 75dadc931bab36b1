"""Cuts a linked image into functions and data that refer to each other by identity, not by address."""

import bisect
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import xxhash

from buildkit.base import elf
from buildkit.base.elf import FUNCTION, OBJECT, Elf, Relocation, Section, Symbol, fields, rows

_STRING = re.compile(rb"[\t\n\r\x1b -~]+(?=\0)")
# What compilers derive from the source's path or from a counter.
_UNIT_ID = re.compile(
    r"(?<=__hip_)(cuid|fatbin|gpubin_handle)_[0-9a-f]+|\.(static|intern|llvm)\.[0-9a-f]+"
    r"|(?<=_GLOBAL__N__)[0-9a-f]{8}|(?<=_INTERNAL_)[0-9a-f]{8}|(?<=_cu_)[0-9a-f]{8}|tmpxft_[0-9a-f_]+"
)
_LABEL_NUMBER = re.compile(r"\.\d+\b|(?<=GCC_except_table)\d+|(?<=__unnamed_)\d+")
# Clang numbers a file's lambdas and unnamed types as it meets them.
_UNNAMED_TYPE = re.compile(r"\d\$_\d+")


class Link(NamedTuple):
    """From `position` in one piece to `offset` in another: its address, or a name if it lies outside."""

    position: int
    target: int | str
    offset: int


class Piece(NamedTuple):
    """A function or a datum. `content` has zeros where `links` stand."""

    name: str
    content: bytes
    links: list[Link]


class Definition(NamedTuple):
    """What an image of device code holds besides kernels. `code` is a hash that no address is part of."""

    # An "image" is known only as a whole. So is what is "unread", whose bytes may differ for no reason.
    kind: Literal["variable", "constant", "function", "kernel entry", "image", "unread"]
    name: str
    code: str


def without_unit_id(text: str) -> str:
    return _UNIT_ID.sub("", text)


def stable_name(name: str) -> str:
    return _UNNAMED_TYPE.sub("3$_0", _LABEL_NUMBER.sub("", without_unit_id(name)))


class Layout:
    """An image's pieces: each a sized symbol, or the bytes from one address in use up to the next."""

    def __init__(self, image: Elf, symbols: Iterable[Symbol], referenced: Iterable[int]) -> None:
        self._elf = image
        # Thread-local zeros share their addresses with the next section.
        loaded = (s for s in image.sections if s.flags & elf.ALLOC and s.size and s.name != ".tbss")
        self.sections = sorted(loaded, key=lambda section: section.address)
        self._section_starts = [section.address for section in self.sections]
        sized = (s for s in symbols if s.size and s.section and s.type in (OBJECT, FUNCTION))
        # Of a symbol's aliases, the same one wins in every build.
        self.symbols = {s.address: s for s in sorted(sized, key=lambda s: (s.size, s.name))}
        self.pointers = {pointer.address: pointer for pointer in self._pointers()}
        self._slots = sorted(self.pointers)

        pointed_at = (p.symbol.address + p.addend for p in self.pointers.values() if _is_internal(p))
        ends = (symbol.address + symbol.size for symbol in self.symbols.values())
        self.starts: list[int] = []
        covered = 0
        for address in sorted({*self.symbols, *ends, *referenced, *pointed_at, *self._section_starts}):
            if address >= covered and self.section_at(address):
                self.starts.append(address)
                covered = address + (self.symbols[address].size if address in self.symbols else 0)

    def section_at(self, address: int) -> Section | None:
        index = bisect.bisect_right(self._section_starts, address) - 1
        if index < 0 or address >= self.sections[index].address + self.sections[index].size:
            return None
        return self.sections[index]

    def rest(self, address: int) -> memoryview:
        """The bytes from `address` to the end of its section."""
        section = self.section_at(address)
        return self._elf.content(section)[address - section.address :] if section else memoryview(b"")

    def start_of(self, address: int) -> int:
        return self.starts[bisect.bisect_right(self.starts, address) - 1]

    def size(self, start: int) -> int:
        if start in self.symbols:
            return self.symbols[start].size
        following = bisect.bisect_right(self.starts, start)
        return self.starts[following] - start if following < len(self.starts) else len(self.rest(start))

    def name(self, start: int) -> str:
        return stable_name(self.symbols[start].name) if start in self.symbols else ""

    def link(self, position: int, address: int) -> Link:
        if not self.section_at(address):
            return Link(position, "the end of a section", 0)
        start = self.start_of(address)
        return Link(position, start, address - start)

    def data(self, start: int, offsets: Iterable[tuple[int, int]] = ()) -> Piece:
        """A piece of data. `offsets` are the positions and targets of 32-bit relative addresses in it."""
        rest, size = self.rest(start), self.size(start)
        content, links = bytearray(rest[:size]), []
        for position, address in offsets:
            content[position : position + 4] = bytes(4)
            links.append(self.link(position, address))
        first, last = (bisect.bisect_left(self._slots, address) for address in (start, start + size))
        for slot in self._slots[first:last]:
            content[slot - start : slot - start + 8] = bytes(8)
            links.append(self._follow(slot - start, self.pointers[slot]))
        if start in self.symbols:
            return Piece(self.name(start), bytes(content) or b"%d zeros" % size, links)
        # The linker lets a string end in another one, which starts the next piece.
        string = None if links else _STRING.match(rest)
        if string and string.end() > size:
            return Piece("", bytes(rest[: string.end()]), [])
        return Piece("", bytes(content).rstrip(b"\0"), links)

    def _follow(self, position: int, pointer: Relocation) -> Link:
        if _is_internal(pointer):
            return self.link(position, pointer.symbol.address + pointer.addend)
        return Link(position, f"{stable_name(pointer.symbol.name)} ({pointer.type})", pointer.addend)

    def _pointers(self) -> Iterable[Relocation]:
        for section in self.sections:
            if section.type == elf.RELA:
                yield from self._elf.relocations(section)
            elif section.type == elf.RELR:
                for slot in _packed_slots(self._elf.content(section)):
                    yield Relocation(slot, 0, Symbol("", 0, 0, 0, 0, 0), *fields("<Q", self.rest(slot)))


def _is_internal(pointer: Relocation) -> bool:
    symbol = pointer.symbol
    if symbol.name:
        return symbol.section != 0 and symbol.type in (OBJECT, FUNCTION)
    return pointer.addend > 0


def _packed_slots(table: memoryview) -> Iterable[int]:
    """The addresses in a RELR table: an even word is one, and an odd word a bitmap of the next 63 slots."""
    following = 0
    for (word,) in rows("<Q", table):
        if word & 1:
            yield from (following + 8 * bit for bit in range(63) if word >> bit + 1 & 1)
            following += 8 * 63
        else:
            yield word
            following = word + 8


def closure_digest(root: int, piece_at: Callable[[int], Piece]) -> str:
    """Hashes a piece with all that it reaches, each known by the order in which it is met."""
    digest, order, queue = xxhash.xxh3_64(), {root: 0}, [root]
    for start in queue:
        piece = piece_at(start)
        digest.update(f"{piece.name} {len(piece.content)} ".encode())
        digest.update(piece.content)
        for position, target, offset in piece.links:
            if isinstance(target, int) and target not in order:
                order[target] = len(queue)
                queue.append(target)
            known_as = order[target] if isinstance(target, int) else target
            digest.update(f"{position} {known_as} {offset};".encode())
    return digest.hexdigest()

"""Reads 64-bit little-endian ELF with `struct`: a general ELF library takes seconds on a library's symbol tables."""

import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from buildkit.base.errors import Failure

MAGIC = b"\x7fELF"
SYMTAB, RELA, DYNAMIC, NOTE, NOBITS, REL, DYNSYM, RELR = 2, 4, 6, 7, 8, 9, 11, 19
WRITE, ALLOC, EXECUTE, EXCLUDE = 1, 2, 4, 1 << 31
SECTION_HEADER_SIZE = 64
OBJECT, FUNCTION, THREAD_LOCAL = 1, 2, 6
_RELOCATABLE = 1
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
_LOAD, _WRITABLE = 1, 2
_EXTENDED_INDEX = 0xFFFF


class Malformed(Failure):
    """A binary is cut short, garbled, or in a format that is not known."""

    def __init__(self, message: str) -> None:
        super().__init__("malformed-binary", message, "Build it again with `buildkit rebuild --clean`.")


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class Symbol(NamedTuple):
    name: str
    type: int
    other: int
    section: int
    address: int
    size: int


class Relocation(NamedTuple):
    address: int
    type: int
    symbol: Symbol
    addend: int


def part(data: memoryview, offset: int, size: int) -> memoryview:
    if offset < 0 or size < 0 or offset + size > len(data):
        raise Malformed(f"cut short or garbled: {size} bytes at {offset} lie outside its {len(data)}")
    return data[offset : offset + size]


def fields(layout: str, data: memoryview, offset: int = 0) -> tuple[int, ...]:
    return struct.unpack(layout, part(data, offset, struct.calcsize(layout)))


def rows(layout: str, data: memoryview) -> Iterator[tuple[int, ...]]:
    if len(data) % struct.calcsize(layout):
        raise Malformed("garbled: a table ends in the middle of a row")
    return struct.iter_unpack(layout, data)


def _string(table: bytes, offset: int) -> str:
    end = table.find(0, offset)
    if end < 0:
        raise Malformed("garbled: a name lies outside its string table")
    return table[offset:end].decode(errors="replace")


class Elf:
    def __init__(self, data: memoryview) -> None:
        if data[:6] != MAGIC + b"\x02\x01":
            raise Malformed("not a 64-bit little-endian ELF file")
        self.data = data
        kind, self.machine, table, count, names_index = fields("<16xHH20xQ12xHH", data)
        self.is_unlinked, self.section_table = kind == _RELOCATABLE, table
        if not table:
            raise Malformed("an ELF file without a section table")
        # With very many sections, the first one holds the numbers that overflow the header.
        many, far_index = fields("<32xQI", data, table)
        headers = list(rows("<IIQQQQIIQ8x", part(data, table, (count or many) * SECTION_HEADER_SIZE)))
        self.sections = [Section("", *header[1:]) for header in headers]
        names = self._strings(far_index if names_index == _EXTENDED_INDEX else names_index)
        self.sections = [Section(_string(names, header[0]), *header[1:]) for header in headers]
        self._symbols: dict[Section, list[Symbol]] = {}

    def at(self, index: int) -> Section:
        if index >= len(self.sections):
            raise Malformed(f"garbled: there is no section {index}")
        return self.sections[index]

    def content(self, section: Section) -> memoryview:
        return memoryview(b"") if section.type == NOBITS else part(self.data, section.offset, section.size)

    def of_type(self, *types: int) -> list[Section]:
        return [section for section in self.sections if section.type in types]

    def symbols(self, *, exported: bool = False) -> list[Symbol]:
        """The full table unless it was stripped; or, if `exported`, the dynamic one."""
        tables = ([] if exported else self.of_type(SYMTAB)) + self.of_type(DYNSYM)
        return self._symbols_in(tables[0]) if tables else []

    def relocations(self, section: Section) -> Iterator[Relocation]:
        symbols = self._symbols_in(self.at(section.link))
        layout = "<QIIq" if section.type == RELA else "<QII"
        for address, kind, index, *addend in rows(layout, self.content(section)):
            if index >= len(symbols):
                raise Malformed(f"garbled: there is no symbol {index}")
            yield Relocation(address, kind, symbols[index], addend[0] if addend else 0)

    def notes(self) -> Iterator[tuple[bytes, int, memoryview]]:
        """The owner, type and content of each note."""
        for section in self.of_type(NOTE):
            data, offset = self.content(section), 0
            while offset + 12 <= len(data):
                owner_size, size, kind = fields("<III", data, offset)
                start = offset + 12 + aligned(owner_size, 4)
                yield bytes(part(data, offset + 12, owner_size)).rstrip(b"\0"), kind, part(data, start, size)
                offset = start + aligned(size, 4)

    def read_only_segments(self) -> Iterator[tuple[int, memoryview]]:
        """The address and bytes of what a process holds exactly as the file does."""
        table, count = fields("<32xQ16xH", self.data)
        for kind, flags, offset, address, size in rows("<IIQQ8xQ16x", part(self.data, table, count * 56)):
            if kind == _LOAD and not flags & _WRITABLE:
                yield address, part(self.data, offset, size)

    def needed(self) -> list[str]:
        """The libraries that this one is linked against."""
        return self._dynamic(_NEEDED)

    def search_folders(self) -> list[str]:
        return [folder for listed in self._dynamic(_RPATH, _RUNPATH) for folder in listed.split(":")]

    def _dynamic(self, *tags: int) -> list[str]:
        found = []
        for table in self.of_type(DYNAMIC):
            offsets = (value for tag, value in rows("<qQ", self.content(table)) if tag in tags)
            found += [_string(self._strings(table.link), offset) for offset in offsets]
        return found

    def init_functions(self) -> set[str]:
        """The library's `PyInit_` symbols, found without decoding the many others."""
        tables = (self._strings(table.link) for table in self.of_type(DYNSYM))
        return {name.decode() for table in tables for name in re.findall(rb"\0(PyInit_\w+)", table)}

    def _strings(self, index: int) -> bytes:
        return bytes(self.content(self.at(index)))

    def _symbols_in(self, table: Section) -> list[Symbol]:
        if table not in self._symbols:
            names = self._strings(table.link)
            self._symbols[table] = [
                Symbol(_string(names, name), info & 0xF, other, section, address, size)
                for name, info, other, section, address, size in rows("<IBBHQQ", self.content(table))
            ]
        return self._symbols[table]


def aligned(size: int, boundary: int) -> int:
    return -(-size // boundary) * boundary


def load(path: Path) -> Elf:
    """Maps an ELF file into memory: a library may be a gigabyte of which little is needed."""
    with open(path, "rb") as stream:
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if stream.peek(1) else b""
    try:
        return Elf(memoryview(mapped))
    except Malformed as error:
        raise Malformed(f"{path}: {error.message}") from None


def is_elf(path: Path) -> bool:
    with open(path, "rb") as stream:
        return stream.read(4) == MAGIC


def is_library(path: Path) -> bool:
    return ".so" in path.suffixes and is_elf(path)


def code_digest(path: Path) -> str:
    """Hashes all that is loaded but the library search path, so `cmake --install` and `strip` keep it."""
    elf = load(path)
    names = [symbol.name for symbol in elf.symbols(exported=True)]
    digest = xxhash.xxh3_128(repr((elf.needed(), names)).encode())
    for section in elf.sections:
        if section.flags & ALLOC and section.name not in (".dynamic", ".dynstr", ".dynsym"):
            digest.update(f"{section.name} {section.address} {section.size}".encode())
            digest.update(elf.content(section))
    return digest.hexdigest()

"""Just enough of 64-bit little-endian ELF to swap a section, since an SDK may lack llvm-objcopy."""

import struct
from typing import NamedTuple

from buildkit.compile.methods.api import Declined

SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
SYMTAB, NOBITS = 2, 8
OBJECT = 1
ALLOC, EXCLUDE = 2, 1 << 31


class Section(NamedTuple):
    name: bytes
    type: int
    flags: int
    address: int
    content: bytes
    link: int
    alignment: int
    header_offset: int


def sections(image: bytes) -> list[Section]:
    if not image.startswith(b"\x7fELF\x02\x01"):
        raise Declined("the compiler's output is not 64-bit ELF")
    table, count, names_index = struct.unpack_from("<Q12xHH", image, 0x28)
    if not count:
        raise Declined("an object has too many sections")
    offsets = range(table, table + count * SECTION.size, SECTION.size)
    rows = [SECTION.unpack_from(image, offset) for offset in offsets]
    names = rows[names_index][4]
    found = []
    for header_offset, (name, kind, flags, address, start, size, link, _, alignment, _) in zip(
        offsets, rows, strict=True
    ):
        content = b"" if kind == NOBITS else image[start : start + size]
        found.append(
            Section(
                _string(image, names + name), kind, flags, address, content, link, alignment, header_offset
            )
        )
    return found


def section(image: bytes, name: bytes) -> Section:
    matches = [each for each in sections(image) if each.name == name]
    if len(matches) != 1:
        raise Declined(f"an object has {len(matches)} sections named {name.decode()}")
    return matches[0]


def replace(image: bytes, old: Section, content: bytes) -> bytes:
    """For an object that is not linked yet, where a section may lie anywhere in the file."""
    result = bytearray(image) + bytes(-len(image) % max(old.alignment, 1))
    struct.pack_into("<QQ", result, old.header_offset + 24, len(result), len(content))
    return bytes(result + content)


def exclude(image: bytes, name: bytes) -> bytes:
    """Tells the linker to drop the sections of this name."""
    result = bytearray(image)
    for each in sections(image):
        if each.name == name:
            struct.pack_into("<Q", result, each.header_offset + 8, each.flags | EXCLUDE)
    return bytes(result)


def symbols(image: bytes, kind: int | None = None) -> dict[bytes, bytes]:
    """The content of each symbol that has any, or of those of one kind."""
    table, found = sections(image), {}
    for symtab in (each for each in table if each.type == SYMTAB):
        for name, info, _, index, address, size in SYMBOL.iter_unpack(symtab.content):
            if size and 0 < index < len(table) and kind in (None, info & 0xF):
                start = address - table[index].address
                found[_string(table[symtab.link].content, name)] = table[index].content[start : start + size]
    return found


def _string(data: bytes, offset: int) -> bytes:
    return data[offset : data.index(b"\0", offset)]

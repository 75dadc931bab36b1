"""Looks into an object and swaps a section of it, since an SDK may lack llvm-objcopy."""

import struct

from buildkit.base import elf
from buildkit.base.elf import Elf
from buildkit.shim.task import Declined

# In a section's header.
_FLAGS, _OFFSET_AND_SIZE = 8, 24


def sections(image: bytes) -> list[tuple[elf.Section, bytes]]:
    parsed = Elf(memoryview(image))
    return [(each, bytes(parsed.content(each))) for each in parsed.sections]


def section(image: bytes, name: str) -> bytes:
    """The content of the one section of this name."""
    parsed = Elf(memoryview(image))
    return bytes(parsed.content(_only(parsed, name)))


def replace(image: bytes, name: str, content: bytes) -> bytes:
    """Gives a section new content. The object must not be linked yet, so that a section may lie anywhere."""
    parsed = Elf(memoryview(image))
    old = _only(parsed, name)
    result = bytearray(image) + bytes(-len(image) % max(old.alignment, 1))
    struct.pack_into("<QQ", result, _header_of(parsed, old) + _OFFSET_AND_SIZE, len(result), len(content))
    return bytes(result + content)


def exclude(image: bytes, name: str) -> bytes:
    """Tells the linker to drop the sections of this name."""
    parsed, result = Elf(memoryview(image)), bytearray(image)
    for each in parsed.sections:
        if each.name == name:
            struct.pack_into("<Q", result, _header_of(parsed, each) + _FLAGS, each.flags | elf.EXCLUDE)
    return bytes(result)


def symbols(image: bytes) -> dict[bytes, bytes]:
    """The content of each symbol that has any."""
    parsed, found = Elf(memoryview(image)), {}
    for symbol in parsed.symbols():
        if symbol.size and 0 < symbol.section < len(parsed.sections):
            home = parsed.at(symbol.section)
            start = symbol.address - home.address
            found[symbol.name.encode()] = bytes(parsed.content(home)[start : start + symbol.size])
    return found


def _only(parsed: Elf, name: str) -> elf.Section:
    matches = [each for each in parsed.sections if each.name == name]
    if len(matches) != 1:
        raise Declined(f"an object has {len(matches)} sections named {name}")
    return matches[0]


def _header_of(parsed: Elf, section: elf.Section) -> int:
    return parsed.section_table + parsed.sections.index(section) * elf.SECTION_HEADER_SIZE

"""Puts an object's new device code into a library that was linked with its old code."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from buildkit.base import elf
from buildkit.base.elf import Elf, Section

# Finished code, which a linker only copies. Relocatable code has other sections, and a link makes more of it.
_COPIED = (".nv_fatbin", ".hip_fatbin")
# The bytes to write into a library, by their offsets.
Patches = dict[int, bytes]


def patches(library: Path, objects: Iterable[tuple[Path, Path]]) -> Patches | None:
    """What turns the library into a link of the second object of each pair, with zeros after its device code.

    None unless the two differ in nothing else, and the new code fits where the old is.
    """
    linked, found = elf.load(library), {}
    for old, new in (map(elf.load, pair) for pair in objects):
        if _host_side(old) != _host_side(new):
            return None
        for before, after in zip(_device_sections(old), _device_sections(new), strict=True):
            places = list(_places_of(bytes(old.content(before)), linked))
            if len(places) != 1 or after.size > before.size:
                return None
            found[places[0]] = bytes(new.content(after)).ljust(before.size, b"\0")
    return found


def _places_of(code: bytes, library: Elf) -> Iterator[int]:
    for section in _device_sections(library):
        content = bytes(library.content(section))
        yield from {section.offset + at for at in (content.find(code), content.rfind(code)) if at >= 0}


def _device_sections(image: Elf) -> list[Section]:
    return [section for section in image.sections if section.name in _COPIED]


def _host_side(image: Elf) -> object:
    """All that a linker takes from an object, but for the device code's bytes and their number."""
    of_device = {number for number, each in enumerate(image.sections) if each.name in _COPIED}
    sections = [
        (each._replace(offset=0, size=0), b"")
        if number in of_device
        else (each._replace(offset=0), _without_sizes(image, each, of_device))
        for number, each in enumerate(image.sections)
    ]
    return image.is_unlinked, sections


def _without_sizes(image: Elf, section: Section, of_device: set[int]) -> object:
    """A section's content. A symbol in the device's code has as many bytes as that."""
    if section.type != elf.SYMTAB:
        return bytes(image.content(section))
    rows = elf.rows("<IHHQQ", image.content(section))
    return [(name, kind, home, at, home not in of_device and size) for name, kind, home, at, size in rows]

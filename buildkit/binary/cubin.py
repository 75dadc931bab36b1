"""Reads the kernels of an NVIDIA cubin, where each has sections of its own."""

import functools

import xxhash

from buildkit.base.elf import ALLOC, EXECUTE, FUNCTION, REL, RELA, Elf, fields, part
from buildkit.binary import occupancy
from buildkit.binary.pieces import Definition, Link, Piece, closure_digest, stable_name
from buildkit.model.kernel import Kernel

_IS_ENTRY = 0x10
_SIZED_VALUE = 4
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F
# Attributes of a kernel that hold symbol or section numbers, which say where things lie and not what runs.
_NUMBERED = {0x0A, 0x0F, 0x37}
# Code reaches these banks by plain offsets, so any kernel of the file may use any of their content.
_SHARED_BANKS = (".nv.constant3", ".nv.constant4")
_OWN_SECTIONS = (".text", ".nv.constant0", ".nv.constant2", ".nv.shared")
_VARIABLES = (".nv.constant3", ".nv.global.init")


def read(arch: str, elf: Elf) -> tuple[list[Kernel], list[Definition]]:
    """The kernels, and a hash of the file's initialised variables."""
    index_of = {section.name: index for index, section in enumerate(elf.sections)}
    figures = {
        (attribute, *fields("<I", value)): fields("<I", value, 4)[0]
        for attribute, value in _attributes(elf, index_of.get(".nv.info", 0))
        if attribute in (_FRAME_SIZE, _REGISTER_COUNT)
    }
    relocations = {section.info: section for section in elf.of_type(REL, RELA)}

    @functools.cache
    def piece(index: int) -> Piece:
        section, links = elf.at(index), []
        for entry in elf.relocations(relocations[index]) if index in relocations else ():
            symbol = entry.symbol
            target = symbol.section if 0 < symbol.section < len(elf.sections) else stable_name(symbol.name)
            links.append(Link(entry.address, target, symbol.address + entry.addend))
        content = xxhash.xxh3_128_digest(elf.content(section))
        return Piece(str(section.size), content, sorted(links, key=lambda link: link.position))

    def digests(*names: str) -> list[str]:
        present = (index_of[name] for name in names if name in index_of)
        return [closure_digest(index, piece) for index in present if elf.at(index).flags & ALLOC]

    shared, kernels = digests(*_SHARED_BANKS), []
    for number, symbol in enumerate(elf.symbols()):
        if symbol.type != FUNCTION or not symbol.other & _IS_ENTRY or not symbol.section:
            continue
        name = symbol.name
        own = digests(*(f"{kind}.{name}" for kind in _OWN_SECTIONS))
        info = _attributes(elf, index_of.get(f".nv.info.{name}", 0))
        attributes = [(attribute, bytes(value)) for attribute, value in info if attribute not in _NUMBERED]
        registers, scratch = figures.get((_REGISTER_COUNT, number)), figures.get((_FRAME_SIZE, number))
        code = xxhash.xxh3_64_hexdigest(repr((own, shared, attributes, registers, scratch)).encode())
        lds = elf.at(index_of.get(f".nv.shared.{name}", 0)).size
        warps = occupancy.of_nvidia(arch, registers or 0)
        kernels.append(Kernel(arch, name, code, registers, scratch=scratch, lds=lds, occupancy=warps))
    others = [Definition("image", name, digest) for name in _VARIABLES for digest in digests(name)]
    if not kernels:
        # It may hold kernels that are marked in a way that we do not know.
        text = b"".join(elf.content(section) for section in elf.sections if section.flags & EXECUTE)
        others.append(Definition("image", "functions", xxhash.xxh3_64_hexdigest(text)))
    return kernels, others


def _attributes(elf: Elf, index: int) -> list[tuple[int, memoryview]]:
    """The entries of an info section; section 0 is empty."""
    data = elf.content(elf.at(index)) if index else memoryview(b"")
    found, offset = [], 0
    while offset < len(data):
        form, attribute, size = fields("<BBH", data, offset)
        sized = form == _SIZED_VALUE
        found.append((attribute, part(data, offset + 4, size) if sized else data[offset + 2 : offset + 4]))
        offset += 4 + (size if sized else 0)
    return found

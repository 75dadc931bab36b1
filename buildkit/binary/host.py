"""The host code and data of an x86-64 library, as pieces that hold no addresses."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from buildkit.binary import device
from buildkit.binary.disassembly import Disassembly, disassemble
from buildkit.binary.elf import EXECUTE, NOTE, Elf, Section, Symbol, fields, rows
from buildkit.binary.pieces import Layout, Link, Piece, without_unit_id

X86_64 = 62
_EXCEPTIONS = ".gcc_except_table"
# What the linker derives from the rest, or the compiler from a path.
_DERIVED = (".dyn", ".rel", ".hash", ".gnu.", ".eh_frame", ".plt", ".got.plt", ".sframe", "__nv_module_id")


class HostCode(NamedTuple):
    pieces: dict[int, Piece]
    functions: set[int]


def is_compared(section: Section) -> bool:
    return not (
        section.type == NOTE or section.name.startswith(_DERIVED) or device.is_device_section(section.name)
    )


def read(path: Path, elf: Elf, symbols: list[Symbol]) -> HostCode:
    listing = disassemble(path)
    frames = dict(_frames(elf))
    # Only data is cut where it is referred to: a jump into a function does not start another.
    outline = Layout(elf, symbols, frames)
    targets = (each.target for each in listing.instructions if isinstance(each.target, int))
    referenced = {target for target in targets if not _is_code(outline, target)}
    tables = listing.tables | set(_jump_tables(outline, listing))
    referenced |= {*frames, *filter(None, frames.values())}
    rough = Layout(elf, symbols, referenced)
    offsets = {start: list(_table_entries(rough, start)) for start in tables & set(rough.starts)}
    entries = (target for table in offsets.values() for _, target in table)
    layout = Layout(elf, symbols, referenced | {entry for entry in entries if not _is_code(rough, entry)})

    code: dict[int, tuple[list[bytes], list[Link]]] = {}
    for address, raw, target in listing.instructions:
        start = layout.start_of(address)
        content, links = code.setdefault(start, ([], []))
        content.append(raw)
        if target is not None:
            position = address - start
            links.append(
                Link(position, target, 0) if isinstance(target, str) else layout.link(position, target)
            )

    found = HostCode({}, set())
    for start in layout.starts:
        section = layout.section_at(start)
        if not section or not is_compared(section):
            continue
        if start in code:
            content, links = code[start]
            if handlers := frames.get(start):
                links.append(layout.link(-1, handlers))
            found.pieces[start] = Piece(layout.name(start), b"".join(content), links)
            found.functions.add(start)
        elif not section.flags & EXECUTE:
            caught = _caught_types(layout, start) if section.name == _EXCEPTIONS else ()
            piece = layout.data(start, offsets.get(start, caught))
            # nvcc writes a hash of the source's path into the kernel names that it registers.
            text = without_unit_id(piece.content.decode("latin-1"))
            found.pieces[start] = piece._replace(content=text.encode("latin-1"))
    return _linked_by_name(found, layout)


def _linked_by_name(found: HostCode, layout: Layout) -> HostCode:
    """A link to what is not compared becomes that section's name; padding that nothing uses is dropped."""
    used = set()
    for piece in found.pieces.values():
        for index, (position, target, _) in enumerate(piece.links):
            if isinstance(target, int) and target not in found.pieces:
                section = layout.section_at(target)
                pointer = layout.pointers.get(target)
                name = pointer.symbol.name if pointer else section.name if section else ""
                piece.links[index] = Link(position, name, 0)
            used.add(target)
    kept = {start: piece for start, piece in found.pieces.items() if any(piece) or start in used}
    return HostCode(kept, found.functions)


def _is_code(layout: Layout, address: int) -> bool:
    section = layout.section_at(address)
    return bool(section and section.flags & EXECUTE)


def _frames(elf: Elf) -> Iterator[tuple[int, int]]:
    """Each function's start and its exception table (or 0), from the unwind data, which `strip` keeps."""
    for section in elf.sections:
        data, offset = elf.content(section) if section.name == ".eh_frame" else memoryview(b""), 0
        while offset + 4 <= len(data) and (length := fields("<I", data, offset)[0]):
            common, distance, extra = fields("<Ii4xB", data, offset + 4)
            if common:
                here = section.address + offset
                (table,) = fields("<i", data, offset + 17) if extra == 4 else (0,)
                yield here + 8 + distance, here + 17 + table if table else 0
            offset += 4 + length


def _jump_tables(layout: Layout, listing: Disassembly) -> Iterator[int]:
    """Data whose first word leads back into the function that uses it, which jumps through a register."""
    jumping = {layout.start_of(address) for address in listing.jumps}
    for address, _, target in listing.instructions:
        if isinstance(target, int) and layout.start_of(address) in jumping and not _is_code(layout, target):
            first = target + int.from_bytes(layout.rest(target)[:4], "little", signed=True)
            if _is_code(layout, first) and layout.start_of(first) == layout.start_of(address):
                yield target


def _table_entries(layout: Layout, start: int) -> Iterator[tuple[int, int]]:
    for position, distance in _words(layout, start, 0):
        if not distance or not layout.section_at(start + distance):
            return
        yield position, start + distance


def _caught_types(layout: Layout, start: int) -> Iterator[tuple[int, int]]:
    """An exception table is relative to its function, but for aligned pointers to the types it catches."""
    for position, distance in _words(layout, start, -start % 4):
        target = start + position + distance
        section = layout.section_at(target)
        # Other fields may look like a pointer into the vtables, but hardly into the few slots of .data.
        if target in layout.pointers and section and section.name == ".data":
            yield position, target


def _words(layout: Layout, start: int, skip: int) -> Iterator[tuple[int, int]]:
    data = layout.rest(start)[skip : layout.size(start)]
    for index, (word,) in enumerate(rows("<i", data[: len(data) & ~3])):
        yield skip + 4 * index, word

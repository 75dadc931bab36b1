"""The host code and data of an x86-64 library, as pieces that hold no addresses."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from buildkit.base.elf import EXECUTE, NOTE, Elf, Section, Symbol, fields, rows
from buildkit.binary import device, registration, unwind
from buildkit.binary.disassembly import Disassembly, disassemble
from buildkit.binary.pieces import Layout, Link, Piece, without_unit_id

X86_64 = 62
_EXCEPTIONS = ".gcc_except_table"
# What the linker derives from the rest, or the compiler from a path.
_DERIVED = (".dyn", ".rel", ".hash", ".gnu.", ".eh_frame", ".plt", ".got.plt", ".sframe", "__nv_module_id")


class HostCode(NamedTuple):
    pieces: dict[int, Piece]
    functions: set[int]
    # The device names of the kernels and variables that it tells the runtime of.
    registered: list[str]


def read(path: Path, elf: Elf, symbols: list[Symbol]) -> HostCode:
    listing, frames = disassemble(path), list(unwind.frames(elf))
    layout, tables = _cut(elf, symbols, listing, frames)
    handlers = {frame.start: frame.handlers for frame in frames if frame.handlers}
    pieces = dict(_functions(layout, listing))
    functions = set(pieces)
    for start in functions & handlers.keys():
        table = handlers[start]
        pieces[start].links.append(layout.link(-1, table))
        pieces[table] = layout.data(table, _caught_types(layout, table))._replace(name="")
    for start in layout.starts:
        section = layout.section_at(start)
        # The linker keeps the exception tables of inline functions whose copies it dropped.
        if section and _is_compared(section) and not section.flags & EXECUTE and section.name != _EXCEPTIONS:
            piece = layout.data(start, tables.get(start, ()))
            # nvcc writes a hash of the source's path into the kernel names that it registers.
            text = without_unit_id(piece.content.decode("latin-1"))
            pieces[start] = piece._replace(content=text.encode("latin-1"))
    pieces = _closed(pieces, layout)
    registered = []
    for start in functions:
        if names := registration.names(pieces[start], pieces):
            registered += names
            first, end = (
                bisect.bisect_left(listing.instructions, address, key=lambda each: each.address)
                for address in (start, start + layout.size(start))
            )
            instructions = (each.code for each in listing.instructions[first:end])
            pieces[start] = registration.unordered(pieces[start], instructions, pieces)
    return HostCode(pieces, functions, registered)


def _is_compared(section: Section) -> bool:
    derived = section.type == NOTE or section.name.startswith(_DERIVED)
    return not derived and not device.is_device_section(section.name)


def _is_code(layout: Layout, address: int) -> bool:
    section = layout.section_at(address)
    return bool(section and section.flags & EXECUTE)


def _cut(
    elf: Elf, symbols: list[Symbol], listing: Disassembly, frames: list[unwind.Frame]
) -> tuple[Layout, dict[int, list[tuple[int, int]]]]:
    """The pieces, and the entries of those that are tables of offsets."""
    bounds = {address for frame in frames for address in frame}
    outline = Layout(elf, symbols, bounds)
    bounds |= {
        each.handlers + unwind.handlers(outline.rest(each.handlers)).size for each in frames if each.handlers
    }
    # Code that nothing describes starts after the padding of the function before it.
    bounds |= {
        *{outline.start_of(each.address): each.address for each in reversed(listing.instructions)}.values()
    }
    # Only data is cut where it is referred to: a jump into a function does not start another.
    targets = {each.target for each in listing.instructions if isinstance(each.target, int)}
    bounds |= {target for target in targets if not _is_code(outline, target)}
    rough = Layout(elf, symbols, bounds)
    starts = (listing.tables | set(_jump_tables(outline, listing))) & set(rough.starts)
    tables = {start: list(_table_entries(rough, start)) for start in starts}
    bounds |= {target for table in tables.values() for _, target in table if not _is_code(rough, target)}
    return Layout(elf, symbols, bounds), tables


def _functions(layout: Layout, listing: Disassembly) -> Iterator[tuple[int, Piece]]:
    found: dict[int, tuple[bytearray, list[Link]]] = {}
    for address, code, target in listing.instructions:
        start = layout.start_of(address)
        content, links = found.setdefault(start, (bytearray(), []))
        content += code
        if isinstance(target, str):
            links.append(Link(address - start, target, 0))
        elif target is not None:
            links.append(layout.link(address - start, target))
    for start, (content, links) in found.items():
        section = layout.section_at(start)
        if section and _is_compared(section):
            # The C runtime's stubs point at an empty table, and so at whatever follows it.
            slots = (layout.pointers.get(link.target) for link in links if isinstance(link.target, int))
            is_stub = any(slot and slot.symbol.name.endswith("registerTMCloneTable") for slot in slots)
            yield start, Piece(layout.name(start), bytes(content), [] if is_stub else links)


def _closed(pieces: dict[int, Piece], layout: Layout) -> dict[int, Piece]:
    """A link to what is not compared becomes a name; padding that nothing uses is dropped."""
    used = set()
    for piece in pieces.values():
        for index, (position, target, _) in enumerate(piece.links):
            used.add(target)
            if isinstance(target, int) and target not in pieces:
                section, pointer = layout.section_at(target), layout.pointers.get(target)
                name = pointer.symbol.name if pointer else section.name if section else ""
                piece.links[index] = Link(position, name, 0)
    return {start: piece for start, piece in pieces.items() if any(piece) or start in used}


def _jump_tables(layout: Layout, listing: Disassembly) -> Iterator[int]:
    """Data whose first word leads back into the function that uses it, which jumps through a register."""
    jumping = {layout.start_of(address) for address in listing.jumps}
    for address, _, target in listing.instructions:
        if isinstance(target, int) and layout.start_of(address) in jumping and not _is_code(layout, target):
            first = target + int.from_bytes(layout.rest(target)[:4], "little", signed=True)
            if _is_code(layout, first) and layout.start_of(first) == layout.start_of(address):
                yield target


def _table_entries(layout: Layout, start: int) -> Iterator[tuple[int, int]]:
    data = layout.rest(start)[: layout.size(start) & ~3]
    for index, (distance,) in enumerate(rows("<i", data)):
        if not distance or not layout.section_at(start + distance):
            return
        yield 4 * index, start + distance


def _caught_types(layout: Layout, start: int) -> Iterator[tuple[int, int]]:
    """An exception table is relative to its function, but for its pointers to the types that it catches."""
    table = layout.rest(start)
    for position in unwind.handlers(table).types:
        target = start + position + fields("<i", table, position)[0]
        if target in layout.pointers:
            yield position, target

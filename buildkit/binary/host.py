"""The host code and data of an x86-64 library, as pieces that hold no addresses."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests
from buildkit.base.elf import EXECUTE, NOTE, SYMTAB, Elf, Section, Symbol, fields, load, rows
from buildkit.base.errors import UsageError
from buildkit.binary import device, disassembly, unwind
from buildkit.binary.disassembly import Listing
from buildkit.binary.pieces import Layout, Link, Piece, without_unit_id
from buildkit.binary.unwind import Frame

_X86_64 = 62
_EXCEPTIONS = ".gcc_except_table"
# What the linker derives from the rest, or the compiler from a path.
_DERIVED = (".dyn", ".rel", ".hash", ".gnu.", ".eh_frame", ".plt", ".got.plt", ".sframe", "__nv_module_id")
# The calls by which host code tells the GPU's runtime of a file's kernels and variables.
_REGISTERS = re.compile(r"__(hip|cuda|mc)Register(Function|Var|ManagedVar|Surface|Texture)\b")
# By a table's address, the position and the target of each of its offsets.
_Tables = dict[int, list[tuple[int, int]]]


class HostCode(NamedTuple):
    pieces: dict[int, Piece]
    functions: set[int]
    # The device names of the kernels and variables that it tells the runtime of.
    registered: list[str]


def read(path: Path, *, as_stripped: bool = False) -> HostCode:
    """Cuts a library into pieces. `as_stripped` ignores the symbols that `strip` would remove."""
    elf = load(path)
    if elf.machine != _X86_64:
        raise UsageError("machine", "only x86-64 code can be compared apart from its addresses")
    symbols = elf.symbols(exported=as_stripped or not elf.of_type(SYMTAB))
    frames = list(unwind.frames(elf))
    listing = disassembly.read(path, [frame.start for frame in frames])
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
        if names := _registered_names(pieces[start], pieces):
            registered += names
            pieces[start] = _unordered(pieces[start], pieces)
    return HostCode(pieces, functions, registered)


def digest(path: Path) -> str:
    """The same for two libraries that differ only in the content of their device code."""
    elf = load(path)
    others = (each for each in elf.sections if each.type != NOTE and not device.is_device_section(each.name))
    return digests.of_values([(each.address, digests.of_bytes(bytes(elf.content(each)))) for each in others])


def _registered_names(function: Piece, pieces: Mapping[int, Piece]) -> list[str]:
    """The device names that a function registers. The compiler wrote it, so it has no other strings."""
    registers = any(_REGISTERS.match(_import(link, pieces)) for link in function.links)
    return _strings(function.links, pieces) if registers else []


def _unordered(function: Piece, pieces: Mapping[int, Piece]) -> Piece:
    """A registering function without its order, which is that in which templates were instantiated."""
    others: list[Link] = []
    calls: list[list[Link]] = []
    arguments: list[Link] = []
    for link in function.links:
        # The fat binary's handle is stored just before the first of the calls.
        (others if any(link.target == other.target for other in others) else arguments).append(link)
        if callee := _import(link, pieces):
            if _REGISTERS.match(callee):
                calls.append(arguments)
            else:
                others += arguments
            arguments = []
    calls.sort(key=lambda call: _strings(call, pieces))
    links = [*others, *arguments, *(link for call in calls for link in call)]
    renumbered = [link._replace(position=number) for number, link in enumerate(links)]
    return Piece(function.name, bytes(sorted(function.content)), renumbered)


def _import(link: Link, pieces: Mapping[int, Piece]) -> str:
    """The outside symbol that a link leads to, directly or, with -fno-plt, through a slot."""
    if isinstance(link.target, str):
        return link.target
    name, content, links = pieces[link.target]
    is_slot = links and not name and not content
    return links[0].target if is_slot and isinstance(links[0].target, str) else ""


def _strings(links: Iterable[Link], pieces: Mapping[int, Piece]) -> list[str]:
    targets = dict.fromkeys(link.target for link in links)
    found = (pieces[target] for target in targets if isinstance(target, int))
    texts = (piece.content for piece in found if piece.content and not piece.name and not piece.links)
    return [text.partition(b"\0")[0].decode(errors="replace") for text in texts]


def _is_compared(section: Section) -> bool:
    derived = section.type == NOTE or section.name.startswith(_DERIVED)
    return not derived and not device.is_device_section(section.name)


def _is_code(layout: Layout, address: int) -> bool:
    section = layout.section_at(address)
    return bool(section and section.flags & EXECUTE)


def _cut(elf: Elf, symbols: list[Symbol], listing: Listing, frames: list[Frame]) -> tuple[Layout, _Tables]:
    """The pieces, and the entries of those that are tables of offsets."""
    bounds = {address for frame in frames for address in frame}
    outline = Layout(elf, symbols, bounds)
    handlers = (frame.handlers for frame in frames if frame.handlers)
    bounds |= {table + unwind.handlers(outline.rest(table)).size for table in handlers}
    # Code that nothing describes starts after the padding of the function before it.
    bounds.update(map(listing.after_padding, outline.starts))
    # Only data is cut where it is referred to: a jump into a function does not start another.
    targets = {each.target for each in listing.instructions if isinstance(each.target, int)}
    bounds |= {target for target in targets if not _is_code(outline, target)}
    rough = Layout(elf, symbols, bounds)
    starts = (listing.tables | set(_jump_tables(outline, listing))) & set(rough.starts)
    tables = {start: list(_table_entries(rough, start)) for start in starts}
    bounds |= {target for table in tables.values() for _, target in table if not _is_code(rough, target)}
    return Layout(elf, symbols, bounds), tables


def _functions(layout: Layout, listing: Listing) -> Iterator[tuple[int, Piece]]:
    for start in layout.starts:
        section = layout.section_at(start)
        if not (section and section.flags & EXECUTE and _is_compared(section)):
            continue
        code, content, links, done = layout.rest(start)[: layout.size(start)], bytearray(), [], 0
        for address, size, kept, target in listing.within(start, start + len(code)):
            position = address - start
            content += bytes(code[done:position]) + kept
            done = position + size
            if isinstance(target, str):
                links.append(Link(position, target, 0))
            elif target is not None:
                links.append(layout.link(position, target))
        content += code[done:]
        # The C runtime's stubs point at an empty table, and so at whatever follows it.
        slots = (layout.pointers.get(link.target) for link in links if isinstance(link.target, int))
        is_stub = any(slot and slot.symbol.name.endswith("registerTMCloneTable") for slot in slots)
        if content:
            yield start, Piece(layout.name(start), bytes(content), [] if is_stub else links)


def _closed(pieces: dict[int, Piece], layout: Layout) -> dict[int, Piece]:
    """The pieces without unused padding, and with a name for each link to what is not compared."""
    used = set()
    for piece in pieces.values():
        for index, (position, target, _) in enumerate(piece.links):
            used.add(target)
            if isinstance(target, int) and target not in pieces:
                section, pointer = layout.section_at(target), layout.pointers.get(target)
                name = pointer.symbol.name if pointer else section.name if section else ""
                piece.links[index] = Link(position, name, 0)
    return {start: piece for start, piece in pieces.items() if any(piece) or start in used}


def _jump_tables(layout: Layout, listing: Listing) -> Iterator[int]:
    """Data whose first word leads back into the function that uses it, which jumps through a register."""
    for start in {layout.start_of(address) for address in listing.jumps}:
        for *_, target in listing.within(start, start + layout.size(start)):
            if isinstance(target, int) and not _is_code(layout, target):
                first = target + int.from_bytes(layout.rest(target)[:4], "little", signed=True)
                if _is_code(layout, first) and layout.start_of(first) == start:
                    yield target


def _table_entries(layout: Layout, start: int) -> Iterator[tuple[int, int]]:
    data = layout.rest(start)[: layout.size(start) & ~3]
    for index, (distance,) in enumerate(rows("<i", data)):
        if not distance or not layout.section_at(start + distance):
            return
        yield 4 * index, start + distance


def _caught_types(layout: Layout, start: int) -> Iterator[tuple[int, int]]:
    """An exception table's pointers to the types that it catches. The rest is relative to its function."""
    table = layout.rest(start)
    for position in unwind.handlers(table).types:
        target = start + position + fields("<i", table, position)[0]
        if target in layout.pointers:
            yield position, target

"""Which host functions differ between two builds of a library, and where each lies."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests, elf
from buildkit.base.errors import UsageError
from buildkit.binary import host, names
from buildkit.binary.host import HostCode
from buildkit.binary.pieces import Piece

# Whether a number in the first build and one in the second could be the same line, moved by an edit above it.
MovedLine = Callable[[int, int], bool]
_NUMBER = re.compile(rb"(\d+)")
_AROUND_A_LAMBDA = re.compile(r"([\w:]+)(?:<[^()]*>)?\((?:[^()]|\([^()]*\))*\)(?: const)?::(?:\{lambda|\$_)")


class Function(NamedTuple):
    address: int
    # Empty in a stripped library.
    name: str


class HostChanges(NamedTuple):
    """The functions of each build that the other has no equal of. A function includes the data that it names."""

    before: list[Function]
    after: list[Function]
    # Those of `after` that are an edit of one of `before`, with more than line numbers changed.
    edited: list[Function]


def read(path: Path) -> HostCode:
    library = elf.load(path)
    if library.machine != host.X86_64:
        raise UsageError("machine", "only x86-64 code can be compared apart from its addresses")
    return host.read(path, library, library.symbols(exported=not library.of_type(elf.SYMTAB)))


def between(a: HostCode, b: HostCode, is_moved: MovedLine) -> HostChanges:
    old, new = ({start: _with_data(code, start) for start in code.functions} for code in (a, b))
    sums = [{start: digests.of_bytes(repr(each)) for start, each in side.items()} for side in (old, new)]
    known = [set(side.values()) for side in sums]
    before, after = (
        [Function(start, code.pieces[start].name) for start, digest in own.items() if digest not in others]
        for code, own, others in ((a, sums[0], known[1]), (b, sums[1], known[0]))
    )
    by_name: dict[str, list[list[Piece]]] = {}
    for function in before:
        by_name.setdefault(function.name, []).append(old[function.address])
    edited = [
        function
        for function in after
        if function.name in by_name
        and not any(
            _only_lines_moved(each, new[function.address], is_moved) for each in by_name[function.name]
        )
    ]
    return HostChanges(before, after, edited)


def families(functions: list[Function]) -> list[str]:
    """For each, the function of the source that it comes from: the same for all its instances and lambdas."""
    found = []
    for function, name in zip(
        functions, names.demangle(each.name.partition(".")[0] for each in functions), strict=True
    ):
        outer = _AROUND_A_LAMBDA.search(name.replace("(anonymous namespace)::", ""))
        found.append(outer[1] if outer else names.family(name) or f"the function at {function.address:#x}")
    return found


def _with_data(code: HostCode, start: int) -> list[Piece]:
    """A function and all data that it reaches, with no addresses. Other functions count only by their names."""
    order, queue, pieces = {start: 0}, [start], []
    for address in queue:
        piece, links = code.pieces[address], []
        for link in piece.links:
            target = link.target
            if isinstance(target, int) and target in code.functions and target != start:
                links.append(link._replace(target=code.pieces[target].name, offset=0))
                continue
            if isinstance(target, int) and target not in order:
                order[target] = len(order)
                queue.append(target)
            links.append(link._replace(target=order[target] if isinstance(target, int) else target))
        pieces.append(piece._replace(links=links))
    return pieces


def _only_lines_moved(old: list[Piece], new: list[Piece], is_moved: MovedLine) -> bool:
    """Each check below an added line gets another `__LINE__`, as a number or in a message."""
    return len(old) == len(new) and all(
        first.links == second.links
        and (
            _numbers_moved(first.content, second.content, is_moved)
            or _text_moved(first.content, second.content, is_moved)
        )
        for first, second in zip(old, new, strict=True)
    )


def _numbers_moved(old: bytes, new: bytes, is_moved: MovedLine) -> bool:
    if old == new:
        return True
    if abs(len(old) - len(new)) > 1:  # Data loses the zeros at its end.
        return False
    at = 0
    while at < max(len(old), len(new)):
        if old[at : at + 1] == new[at : at + 1]:
            at += 1
        elif is_moved(*(int.from_bytes(each[at : at + 4], "little") for each in (old, new))):
            at += 4
        else:
            return False
    return True


def _text_moved(old: bytes, new: bytes, is_moved: MovedLine) -> bool:
    first, second = _NUMBER.split(old), _NUMBER.split(new)
    if first[::2] != second[::2]:
        return False
    pairs = zip(first[1::2], second[1::2], strict=True)
    return all(one == other or is_moved(int(one[:9]), int(other[:9])) for one, other in pairs)

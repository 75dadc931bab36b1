"""Which host functions differ between two builds of a library, and where each lies."""

import re
from collections.abc import Callable
from typing import NamedTuple

from buildkit.binary import names
from buildkit.binary.host import HostCode

# Whether a number in the first build and one in the second could be the same line, moved by an edit above it.
MovedLine = Callable[[int, int], bool]
# Pieces as plain values: the name, the content and the links of each.
_Closure = tuple[tuple[str, bytes, tuple[object, ...]], ...]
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


def between(a: HostCode, b: HostCode, is_moved: MovedLine) -> HostChanges:
    old, new = ({start: _with_data(code, start) for start in code.functions} for code in (a, b))
    common = set(old.values()) & set(new.values())
    before = [Function(start, a.pieces[start].name) for start in old if old[start] not in common]
    after = [Function(start, b.pieces[start].name) for start in new if new[start] not in common]
    by_name: dict[str, list[_Closure]] = {}
    for address, name in before:
        by_name.setdefault(name, []).append(old[address])

    def is_edit(function: Function) -> bool:
        namesakes, pieces = by_name.get(function.name, []), new[function.address]
        return bool(namesakes) and not any(_only_lines_moved(each, pieces, is_moved) for each in namesakes)

    return HostChanges(before, after, list(filter(is_edit, after)))


def families(functions: list[Function]) -> list[str]:
    """For each, the function of the source that it comes from: the same for all its instances and lambdas."""
    found, plain = [], names.demangle(each.name.partition(".")[0] for each in functions)
    for function, name in zip(functions, plain, strict=True):
        outer = _AROUND_A_LAMBDA.search(name.replace("(anonymous namespace)::", ""))
        found.append(outer[1] if outer else names.family(name) or f"the function at {function.address:#x}")
    return found


def _with_data(code: HostCode, start: int) -> _Closure:
    """A function and all data that it reaches, with no addresses. Other functions count only by their names."""
    order, queue, pieces = {start: 0}, [start], []
    for address in queue:
        piece, links = code.pieces[address], []
        for position, target, offset in piece.links:
            if isinstance(target, int) and target in code.functions and target != start:
                target, offset = code.pieces[target].name, 0
            elif isinstance(target, int):
                if target not in order:
                    order[target] = len(order)
                    queue.append(target)
                target = order[target]
            links.append((position, target, offset))
        pieces.append((piece.name, piece.content, tuple(links)))
    return tuple(pieces)


def _only_lines_moved(old: _Closure, new: _Closure, is_moved: MovedLine) -> bool:
    """Whether pieces differ only in `__LINE__`, which each check has as a number or in a message."""
    if [links for *_, links in old] != [links for *_, links in new]:
        return False
    pairs = ((a, b) for (_, a, _), (_, b, _) in zip(old, new, strict=True))
    return all(_numbers_moved(a, b, is_moved) or _text_moved(a, b, is_moved) for a, b in pairs)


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

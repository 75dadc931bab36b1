"""Reads the function in which host code tells the GPU's runtime of a file's kernels and variables."""

import re
from collections.abc import Iterable, Mapping

from buildkit.binary.pieces import Link, Piece

_REGISTERS = re.compile(r"__(hip|cuda|mc)Register(Function|Var|ManagedVar|Surface|Texture)\b")


def names(function: Piece, pieces: Mapping[int, Piece]) -> list[str]:
    """The device names that a function registers. The compiler wrote it, so it has no other strings."""
    if not any(_REGISTERS.match(_import(link, pieces)) for link in function.links):
        return []
    return _strings(function.links, pieces)


def unordered(function: Piece, instructions: Iterable[bytes], pieces: Mapping[int, Piece]) -> Piece:
    """The same piece in whatever order it registers, which is that in which templates were instantiated."""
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
    return Piece(function.name, b"".join(sorted(instructions)), renumbered)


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
    return [
        piece.content.partition(b"\0")[0].decode(errors="replace")
        for piece in found
        if piece.content and not piece.name and not piece.links
    ]

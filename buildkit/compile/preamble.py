"""Cuts the leading #includes of a source into layers that can be precompiled apart from it."""

import itertools
import os
import re
from typing import NamedTuple

from buildkit.compile import files
from buildkit.compile.command import Command

BOM = b"\xef\xbb\xbf"
_COMMENT = rb"//(?:\\\r?\n|[^\n])*|/\*(?s:.*?)\*/"
BLANK = re.compile(rb"(?:\s|" + _COMMENT + rb")*")
# One logical line. No alternative can fail after another has matched, so nothing backtracks.
DIRECTIVE = re.compile(rb'#[ \t]*(\w+)((?:\\\r?\n|"(?:\\.|[^"\\\n])*"|' + _COMMENT + rb"|[^\n])*)\n?")
NAME = re.compile(rb'[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)')
DEPTH = {b"if": 1, b"ifdef": 1, b"ifndef": 1, b"endif": -1}
DEPTH |= dict.fromkeys([b"elif", b"else", b"define", b"undef", b"include"], 0)
# These mean something else in a file of another name, or in another folder.
TIED_TO_THE_SOURCE = re.compile(rb"__has_include\w*\s*\(\s*[^<\s]|__BASE_FILE__|__INCLUDE_LEVEL__")


class Layer(NamedTuple):
    text: bytes  # A header that stands for these lines of the source, wherever it is put.
    end: int  # The offset in the source at which the rest begins.
    in_project: bool


def layers(command: Command, source: bytes, folders: list[str], own_folder: str) -> list[Layer]:
    """At most two: what precedes the first header of the project, then the remainder.

    `own_folder` is how the compiler spells the source's folder.
    """
    start = position = len(BOM) if source.startswith(BOM) else 0
    project = [folder for folder in folders if files.is_inside(folder, command.work_dir)]
    ends: dict[bool, int] = {}  # By whether a header of the project has been seen.
    beside: list[int] = []
    depth, included, in_project = 0, False, False
    while directive := DIRECTIVE.match(source, _skip_blank(source, position)):
        word, rest = directive.groups()
        if word not in DEPTH or TIED_TO_THE_SOURCE.search(rest) or not directive[0].endswith(b"\n"):
            break
        if word == b"include":
            if not (name := NAME.match(source, directive.start(2))):
                break
            path = os.fsdecode(name[1] or name[2])
            if name[1] and not path.startswith("/") and os.path.isfile(os.path.join(own_folder, path)):
                beside.append(name.start(1))
                in_project = True
            in_project |= any(os.path.isfile(os.path.join(folder, path)) for folder in project)
            included = True
        position, depth = directive.end(), depth + DEPTH[word]
        if depth == 0 and included:
            ends[in_project], included = position, False

    prefix = os.fsencode(os.path.join(os.getcwd(), own_folder, ""))
    found = []
    for in_project, end in ends.items():
        cuts = [start, *(offset for offset in beside if start <= offset < end), end]
        text = prefix.join(source[first:last] for first, last in itertools.pairwise(cuts))
        found.append(Layer(line_marker(command, source, start) + text, end, in_project))
        start = end
    return found


def line_marker(command: Command, source: bytes, offset: int) -> bytes:
    return b'#line %d "%s"\n' % (source.count(b"\n", 0, offset) + 1, os.fsencode(command.source))


def _skip_blank(source: bytes, position: int) -> int:
    blank = BLANK.match(source, position)
    return blank.end() if blank else position

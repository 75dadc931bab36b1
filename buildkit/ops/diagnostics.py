"""Picks the errors out of what a compiler or a linker printed."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base import files

_AT = r"(?P<file>\S[^:]*):(?P<line>\d+)(?::\d+)?: "
_ERROR = re.compile(rf"{_AT}(?:[a-z]+ |internal compiler )?error[^:]*: (?P<message>.*)")
_MACRO = re.compile(rf"{_AT}note: expanded from macro")
_INCLUDED = re.compile(r"(?:In file included|\s+) from (?P<file>[^:]+):(?P<line>\d+)")
_UNPLACED = re.compile(
    r"(?:\berror|\bfatal)\s*: (.*)|(undefined reference to .*|multiple definition of .*|cannot find -l.*)"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")


class SourceLine(NamedTuple):
    """`file` is relative to the checkout, absolute if outside it, and empty if the tool named none."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Error(NamedTuple):
    place: SourceLine
    message: str
    # The includes that lead to it, from the source file on.
    chain: tuple[SourceLine, ...] = ()
    # clang reports a macro's error where the macro is used, and names its definition in a note.
    macro: SourceLine | None = None


def errors(lines: Sequence[str], checkout: Path) -> list[Error]:
    """At least one: the command failed, whatever it printed. Relative paths start at the current folder."""

    def place(match: re.Match[str]) -> SourceLine:
        if match["file"].startswith("<"):  # <inline asm>, <unknown>
            return SourceLine()
        path = os.path.abspath(match["file"])
        return SourceLine(files.relative_to(path, checkout) or path, int(match["line"]))

    found: list[Error] = []
    chain: list[SourceLine] = []
    lines = [_COLOUR.sub("", line) for line in lines if line.strip()]
    for line in lines:
        if match := _INCLUDED.match(line):
            # clang lists them from the source inwards, and GCC, with indented lines, from the header out.
            chain.insert(0 if line[0] == " " else len(chain), place(match))
            continue
        if match := _ERROR.match(line):
            found.append(Error(place(match), match["message"], tuple(chain)))
        elif found and (match := _MACRO.match(line)):
            macro = place(match)
            found[-1] = found[-1] if os.path.isabs(macro.file) else found[-1]._replace(macro=macro)
        elif not re.match(r"\s*\d* \|", line) and (match := _UNPLACED.search(line)):
            found.append(Error(SourceLine(), match[1] or match[2]))
        if re.match(_AT, line):
            chain = []
    return found or [Error(SourceLine(), lines[-1] if lines else "it failed and printed nothing")]

"""An edit that moves no line, and leaves every directive, comment and string beginning and ending where it did."""

import re
from typing import NamedTuple

from buildkit.base import files

# What could begin or end one of those across lines, in any of its spellings, or draw a warning in a comment.
REACHES_FURTHER = re.compile(rb"#|%:|\?\?|\\|/\*|\*/|\r.|[\0\x80-\xff]")
# With these, a line's number or meaning depends on more than the lines around it.
ODD_FILE = re.compile(rb'R"|\?\?/|\r(?!\n)|#\s*(line|\d)')
CODE_BEFORE_COMMENT = re.compile(rb"""([^"']*?)//""")
CONDITIONS = re.compile(rb"^[ \t]*#[ \t]*(if|endif)", re.MULTILINE)


class Edit(NamedTuple):
    path: str
    text: list[bytes]
    # What each line was whose code has changed, by its index.
    lines: dict[int, bytes]

    @property
    def is_conditional(self) -> bool:
        words = (
            CONDITIONS.findall(b"\n".join(self.text[:index])) for index in (min(self.lines), max(self.lines))
        )
        return all(each.count(b"if") > each.count(b"endif") for each in words)

    def with_lines(self, lines: dict[int, bytes], end: int | None = None) -> bytes:
        return b"\n".join(lines.get(index, line) for index, line in enumerate(self.text[:end]))


def between(path: str, before: bytes | None) -> Edit | None:
    """From `before` to what the file holds now. None if it is not such an edit."""
    try:
        now = files.read(path)
    except OSError:
        return None
    if before is None or before.count(b"\n") != now.count(b"\n") or ODD_FILE.search(before + b"\n" + now):
        return None
    text, lines = now.split(b"\n"), {}
    for index, (old, new) in enumerate(zip(before.split(b"\n"), text, strict=True)):
        if old == new:
            continue
        is_continued = index and text[index - 1].rstrip().endswith(b"\\")
        if is_continued or REACHES_FURTHER.search(old) or REACHES_FURTHER.search(new):
            return None
        if code(old) != code(new):
            lines[index] = old
    return Edit(path, text, lines)


def code(line: bytes) -> bytes:
    """Without a comment at its end."""
    found = CODE_BEFORE_COMMENT.match(line)
    return (found[1] if found else line).rstrip()

"""An edit that leaves every directive, comment and string beginning and ending where it did."""

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from buildkit.base import files

# What could begin or end one of those across lines, in any of its spellings, or draw a warning in a comment.
REACHES_FURTHER = re.compile(rb"#|%:|\?\?|\\|/\*|\*/|\r.|[\0\x80-\xff]")
# With these, a line's number or meaning depends on more than the lines around it.
ODD_FILE = re.compile(rb'R"|\?\?/|\r(?!\n)|#\s*(line|\d)')
CODE_BEFORE_COMMENT = re.compile(rb"""([^"']*?)//""")
CONDITIONS = re.compile(rb"^[ \t]*#[ \t]*(if|endif)", re.MULTILINE)
LONGEST_DIFF = 3000  # Lines. The time to find what has moved grows with their square.


class Change(NamedTuple):
    """The lines from `start` to `end` of the new text, counted from 0, and those that they replace."""

    start: int
    end: int
    old: list[bytes]


class Edit(NamedTuple):
    path: str
    before: list[bytes]
    text: list[bytes]
    changes: list[Change]  # Of more than comments and blank lines.
    first_moved: int | None  # The first line that may have had another number, if any.

    @property
    def is_conditional(self) -> bool:
        places = (self.changes[0].start, self.changes[-1].end)
        words = (CONDITIONS.findall(b"\n".join(self.text[:index])) for index in places)
        return all(each.count(b"if") > each.count(b"endif") for each in words)

    def marked(self, mark: bytes) -> bytes:
        """The new text, with a line that holds `mark` in the place of each change."""
        text = self.text.copy()
        for change in reversed(self.changes):
            text[change.start : change.end] = [mark]
        return b"\n".join(text)


def between(path: str, before: bytes | None) -> Edit | None:
    """From `before` to what the file holds now. None if it is not such an edit."""
    try:
        now = files.read(path)
    except OSError:
        return None
    if before is None or ODD_FILE.search(before + b"\n" + now):
        return None
    was, text = before.split(b"\n"), now.split(b"\n")
    changes, first_moved = [], None
    for change in _differences(was, text):
        new = text[change.start : change.end]
        is_continued = change.start and text[change.start - 1].rstrip().endswith(b"\\")
        if is_continued or any(map(REACHES_FURTHER.search, [*change.old, *new])):
            return None
        if list(filter(None, map(code, change.old))) != list(filter(None, map(code, new))):
            changes.append(change)
        if first_moved is None and len(new) != len(change.old):
            first_moved = change.start
    return Edit(path, was, text, changes, first_moved)


def code(line: bytes) -> bytes:
    """Without a comment at its end."""
    found = CODE_BEFORE_COMMENT.match(line)
    return (found[1] if found else line).rstrip()


def _differences(old: list[bytes], new: list[bytes]) -> Iterator[Change]:
    if len(old) == len(new):
        yield from (Change(index, index + 1, [line]) for index, line in enumerate(old) if line != new[index])
        return
    start = _alike(old, new)
    same_at_end = _alike(old[start:][::-1], new[start:][::-1])
    old, new = (lines[start : len(lines) - same_at_end] for lines in (old, new))
    if len(old) > LONGEST_DIFF:
        yield Change(start, start + len(new), old)
        return
    for kind, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            yield Change(start + new_start, start + new_end, old[old_start:old_end])


def _alike(old: list[bytes], new: list[bytes]) -> int:
    """How many lines both begin with."""
    count = min(len(old), len(new))
    return next((index for index in range(count) if old[index] != new[index]), count)

"""Where the sources of two builds differ, as far as git can tell."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

_FILE = re.compile(r"^diff --git a/(.*) b/\1$", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d+)\S* \+\S+ @@.*\n", re.MULTILINE)
# No source is longer, and so no larger number is a line's.
_MOST_LINES = 100_000


class Place(NamedTuple):
    """A run of changed lines."""

    line: int
    # How far it moves the lines below it, together with the places above it.
    shift: int
    lines: list[str]


class SourceEdit(NamedTuple):
    places: list[Place]

    def is_moved(self, before: int, after: int) -> bool:
        return any(
            place.line <= before < _MOST_LINES and after - before == place.shift for place in self.places
        )

    def is_one_place(self) -> bool:
        """If so, all changed code comes from that place. A line that is not indented may start another function."""
        if len(self.places) != 1:
            return False
        lines = self.places[0].lines
        is_one_line = all(sum(line.startswith(sign) for line in lines) <= 1 for sign in "+-")
        return is_one_line or not any(line[1:2].strip() for line in lines)


def parse(patch: str, read: Collection[str]) -> SourceEdit:
    """Only the files that either build has `read` count."""
    places = []
    _, *files = _FILE.split(patch)
    for path, text in zip(files[::2], files[1::2], strict=True):
        shift = 0
        _, *hunks = _HUNK.split(text if path in read else "")
        for start, body in zip(hunks[::2], hunks[1::2], strict=True):
            line = int(start)
            for is_changed, run in itertools.groupby(
                body.splitlines(), lambda each: each.startswith(("+", "-"))
            ):
                lines = list(run)
                if is_changed:
                    shift += sum(1 if each.startswith("+") else -1 for each in lines)
                    places.append(Place(line, shift, lines))
                line += sum(not each.startswith(("+", "\\")) for each in lines)
    return SourceEdit(places)

"""What a step read, as a map from keys to digests.

./csrc/a.cu    a file in the checkout       ./csrc/    the names in a folder there
/usr/x.h       a file outside it            /usr/      the names in a folder there
$NAME          an environment variable      =NAME      a setting, such as a cache variable
./csrc//*.cu   the names that match there   !WORDS     git's answer to a question about the checkout
"""

import json
from collections.abc import Iterable

from msgspec import Struct

# For something that changed while it was being read. It equals no real digest.
UNSETTLED = "unsettled"
SOURCE_NAMES = "=source file names"
# Stands between a folder and a pattern. No normal path holds it.
LOOKUP = "//"


def is_about_names(key: str) -> bool:
    """Whether it stands for which files there are, and not for what one holds."""
    return key == SOURCE_NAMES or (key[0] in "./" and (key.endswith("/") or LOOKUP in key))


class Inputs(Struct, frozen=True):
    digests: dict[str, str]
    # Per key, a bit for each of the target's compiles that read it, in hexadecimal.
    readers: dict[str, str] = {}

    def part(self, *, outside: bool) -> "Inputs":
        """The many, rarely changing files outside the checkout, or all the rest."""
        return Inputs(
            {key: value for key, value in sorted(self.digests.items()) if key.startswith("/") == outside},
            {key: value for key, value in sorted(self.readers.items()) if key.startswith("/") == outside},
        )


class Change(Struct, frozen=True):
    key: str
    # "changed", "added" or "removed"
    how: str

    @property
    def subject(self) -> str:
        if self.key[0] == "!":
            return f"`git {' '.join(json.loads(self.key[1:])[1:])}`"
        if self.key[0] in "./" and LOOKUP in self.key:
            return self.key.replace(LOOKUP, "/").removeprefix("./")
        if self.key.endswith("/"):
            return f"the files in {self.key.removeprefix('./') or 'the top folder'}"
        return self.key.removeprefix("./").removeprefix("=")


def describe(changes: Iterable[Change]) -> list[str]:
    """Files first. That their folders and the set of names changed with them goes without saying."""
    unique = list({change.key: change for change in changes}.values())
    direct = [change for change in unique if not is_about_names(change.key)]
    direct = direct or [change for change in unique if LOOKUP in change.key]
    return [
        change.subject + ("" if change.how == "changed" else f" ({change.how})")
        for change in sorted(direct or unique, key=lambda change: (change.key[0] != ".", change.key))
    ]

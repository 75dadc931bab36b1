"""What a step read, as a map from keys to digests.

./csrc/a.cu    a file in the checkout       ./csrc/    the names in a folder there
/usr/x.h       a file outside it            /usr/      the names in a folder there
$NAME          an environment variable      =NAME      a setting, such as a cache variable
"""

from msgspec import Struct

# For something that changed while it was being read. It equals no real digest.
UNSETTLED = "unsettled"
SOURCE_NAMES = "=source file names"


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
        if self.key.endswith("/"):
            return f"the files in {self.key.removeprefix('./') or 'the top folder'}"
        return self.key.removeprefix("./").removeprefix("=")

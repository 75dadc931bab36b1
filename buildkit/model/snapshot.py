"""The checkout's files at one moment, by content."""

from typing import NamedTuple

from msgspec import Struct

SOURCE_SUFFIXES = (
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".mlu", ".maca", ".cl", ".s", ".S", ".asm"),
    *(".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".def"),
    *(".cmake", "CMakeLists.txt"),
)


class Entry(NamedTuple):
    digest: str
    executable: bool
    ignored: bool


class Snapshot(Struct, frozen=True):
    # By path, relative to the checkout.
    files: dict[str, Entry]
    # Why git could not be used; None if it could.
    no_git: str | None

    def below(self, folder: str) -> dict[str, Entry]:
        """The files in a folder, relative to it."""
        prefix = f"{folder}/"
        return {path[len(prefix) :]: entry for path, entry in self.files.items() if path.startswith(prefix)}


class Baseline(Struct, frozen=True):
    """A commit to compare the checkout with."""

    name: str
    commit: str
    # Whether the installed package was made from it. If not, it serves the source patch only.
    installed: bool
    digests: dict[str, str]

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
    # Ignored and bulky files that stay out of the overlay, and with a slash the folders that were not walked.
    left_out: frozenset[str] = frozenset()
    # Such files and folders that are in it all the same, as a build has looked for them.
    looked_for: frozenset[str] = frozenset()
    # Tracked files that a sparse checkout lacks. They are not deleted.
    not_checked_out: frozenset[str] = frozenset()
    # What the overlay is to hold in place of these files, after `--set`. `files` has the digests of that.
    replaced: dict[str, bytes] = {}

    def is_unwalked(self, path: str) -> bool:
        """Whether a path is a folder that was left out, or lies in one."""
        ends = (index + 1 for index, character in enumerate(path) if character == "/")
        return any(path[:end] in self.left_out for end in ends)


class Baseline(Struct, frozen=True):
    """A commit to compare the checkout with."""

    name: str
    commit: str
    # Whether the installed package was made from it. If not, it serves the source patch only.
    installed: bool
    # Of its files as git checks them out; and as git stores them, where that differs, as by line endings.
    digests: dict[str, str]
    as_stored: dict[str, str] = {}

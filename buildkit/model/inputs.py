"""The kinds of thing that a build depends on. Each has a digest, which `project/fingerprints` gives.

A relative path is one in the checkout. That of a folder ends in a slash, and the checkout's top is "".
"""

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

# The digest of something that changed while it was being read. It equals no real one.
UNSETTLED = "unsettled"


class _Input(Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class FileContent(_Input, frozen=True):
    path: str


class FolderNames(_Input, frozen=True):
    path: str


class Search(_Input, frozen=True):
    """The names that match a glob pattern in a folder, whatever those files hold."""

    path: str
    pattern: str


class SourceNames(_Input, frozen=True):
    """The names of all source files in the checkout."""


class GitAnswer(_Input, frozen=True):
    """What git says when it is run with these arguments in that folder of the checkout."""

    folder: str
    arguments: tuple[str, ...]


class Variable(_Input, frozen=True):
    """An environment variable. The name may hold a `*`."""

    name: str


class Setting(_Input, frozen=True):
    """What every build depends on, whatever it reads: the arch, the Python, a cache variable."""

    name: str


class CpuFeatures(_Input, frozen=True):
    """This machine's processor, for code that is tuned to it."""


class Shipped(_Input, frozen=True):
    """That the project's wheel has a file, by its path in the package. It may be a copy of one in the checkout.

    Only whether the `source` exists counts: its content is installed without a build.
    """

    path: str
    source: str


Place = FileContent | FolderNames | Search
Input = Place | SourceNames | GitAnswer | Variable | Setting | CpuFeatures | Shipped
# Each input with its digest.
Digested = dict[Input, str]
How = Literal["changed", "added", "removed"]

ACCELERATE = Setting("accelerate")
BUILDKIT = Setting("buildkit's version")
CPU_FILE = "/proc/cpuinfo"


class Inputs(NamedTuple):
    """All that a target was built from."""

    digests: Digested
    # Per input, a bit for each of the target's compiles that read it.
    readers: dict[Input, int] = {}  # noqa: RUF012


class Change(NamedTuple):
    input: Input
    how: How


def at(path: str) -> FileContent | FolderNames:
    return FolderNames(path) if path.endswith("/") or not path else FileContent(path)


def is_in_checkout(given: Input) -> bool:
    if isinstance(given, Place):
        return not os.path.isabs(given.path)
    return isinstance(given, SourceNames | GitAnswer | Shipped)


def checkout_files(inputs: Iterable[Input]) -> list[str]:
    return [each.path for each in inputs if isinstance(each, FileContent) and is_in_checkout(each)]


def in_words(given: Input) -> str:
    match given:
        case FileContent(text) | Setting(text) | Shipped(_, text):
            return text
        case FolderNames(path):
            return f"the files in {path or 'the top folder'}"
        case Search(path, pattern):
            return path + pattern
        case SourceNames():
            return "source file names"
        case GitAnswer(_, arguments):
            return f"`git {' '.join(arguments[:-1] if '--stdin' in arguments else arguments)}`"
        case Variable(name):
            return f"${name}"
        case CpuFeatures():
            return CPU_FILE


def describe(changes: Iterable[Change]) -> list[str]:
    """The changes in words, the checkout's first. A file stands for its folder and the set of names too."""
    unique = dict(changes)
    direct = [each for each in unique if not isinstance(each, FolderNames | Search | SourceNames)]
    shown: Iterable[Input] = direct or [each for each in unique if isinstance(each, Search)] or list(unique)
    return [
        in_words(each) + ("" if unique[each] == "changed" else f" ({unique[each]})")
        for each in sorted(shown, key=lambda each: (not is_in_checkout(each), in_words(each)))
    ]

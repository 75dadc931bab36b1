"""What a compile depended on: the files that it read, and those that it looked for in vain.

Search order is not modelled. Every folder counts for every name, which can only err towards
rebuilding.
"""

import functools
import os
import re
import stat
import time
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from buildkit.base import digests, files
from buildkit.shim.command import Command, normal_folder

DIRECTIVE = re.compile(rb'#[ \t]*(?:include|import|embed)(_next)?\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|[\w\\/])')
# The upper-case form finds wrapper macros, such as PYBIND11_HAS_INCLUDE(<optional>).
PROBES = [
    re.compile(word + rb'(_next|_NEXT)?_*\s*\(\s*(?:"([^"\n]+)"|<([^>\n]+)>)')
    for word in (b"has_include", b"HAS_INCLUDE")
]
# The assembler's own ways to read a file, which no depfile lists.
EMBEDS = re.compile(rb'\.inc(?:bin\b|lude\s+\\?")')


class Changed(Exception):
    """An input was written or removed after the compile began."""


@dataclass
class Reads:
    reads: dict[str, str] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    present: set[str] = field(default_factory=set)  # Candidates that exist but were not read.


def joined(parts: Iterable[Reads]) -> Reads:
    whole = Reads()
    for part in parts:
        whole.reads |= part.reads
        whole.absent |= part.absent
    return whole


class _Search:
    """Looks names up as the preprocessor would, and remembers every answer."""

    def __init__(self, folders: list[str]) -> None:
        self.folders = folders
        self.absent: set[str] = set()
        self.found: set[str] = set()
        self._modes: dict[str, int] = {}
        self._parents: dict[tuple[str, str], str | None] = {}
        self._everywhere: dict[str, list[str]] = {}

    def include(self, name: str, beside: str | None, is_next: bool = False) -> list[str]:
        """The candidates that exist. `beside` is the includer's folder, for a name in quotes."""
        near = self._find(beside, name) if beside else None
        if near and not is_next:
            return [near]
        if name not in self._everywhere:
            self._everywhere[name] = [path for folder in self.folders if (path := self._find(folder, name))]
        return self._everywhere[name]

    def _find(self, folder: str, name: str) -> str | None:
        inner, _, base = name.rpartition("/")
        where = ("/" if name.startswith("/") else folder, inner)
        if where not in self._parents:
            self._parents[where] = self._descend(*where)
        parent = self._parents[where]
        path = f"{parent}/{base}"
        if parent is None or not stat.S_ISREG(self._mode(path)):
            return None
        self.found.add(path)
        return path

    def _descend(self, folder: str, inner: str) -> str | None:
        for part in [".", *inner.split("/")]:
            folder = normal_folder(f"{folder.rstrip('/')}/{part}")
            if not stat.S_ISDIR(self._mode(folder)):
                return None
        return folder.rstrip("/")

    def _mode(self, path: str) -> int:
        if path not in self._modes:
            try:
                self._modes[path] = os.stat(path).st_mode
            except (OSError, ValueError) as error:
                self._modes[path] = 0
                if isinstance(error, FileNotFoundError):
                    self.absent.add(path)
        return self._modes[path]


class _Text(NamedTuple):
    digest: str
    includes: list[tuple[bytes, bytes, bytes]]  # `_next`, a name in quotes, a name in angle brackets
    probes: list[tuple[bytes, bytes, bytes]]
    may_embed: bool


@functools.cache
def digest(path: str) -> str:
    """A file's digest, taken once for all passes: `check_unchanged` makes that safe."""
    return digests.of_bytes(_read(path))


def have_digests(reads: dict[str, str]) -> bool:
    try:
        return all(digest(path) == expected for path, expected in reads.items())
    except (OSError, Changed):
        return False


@functools.cache
def _text(path: str) -> _Text:
    content = _read(path)
    probes = [found for probe in PROBES for found in probe.findall(content)]
    return _Text(digests.of_bytes(content), DIRECTIVE.findall(content), probes, bool(EMBEDS.search(content)))


def read_ahead(command: Command, paths: Iterable[str]) -> None:
    """Does most of the work of `scan`, while a core would be idle."""
    for path in paths:
        _text(command.absolute(path))


def may_embed(paths: Iterable[str]) -> bool:
    return any(_text(path).may_embed for path in paths)


def scan(command: Command, paths: Iterable[str], folders: list[str], known: Container[str] = ()) -> Reads:
    """Digests the `paths` that the compiler listed, bar the `known` ones, and finds what could shadow them."""
    everything = {path if path in known else command.absolute(path) for path in paths}
    names = {path.rpartition("/")[2] for path in everything}
    listed = {path for path in everything if path not in known}
    search = _Search(folders)
    reads = {}
    probed: set[str] = set()
    computed_in: set[str] = set()
    for path in listed:
        reads[path], includes, probes, _ = _text(path)
        folder = os.path.dirname(path)
        for is_next, quoted, angled in includes:
            name = os.fsdecode(quoted or angled)
            if not name:
                computed_in.add(folder)
            elif name.rpartition("/")[2] in names:  # Otherwise no pass reached this line.
                search.include(name, folder if quoted else None, bool(is_next))
        for is_next, quoted, angled in probes:
            name = os.fsdecode(quoted or angled)
            probed.update(search.include(name, folder if quoted else None, bool(is_next)))

    # What no directive names came by a macro or by -include, under any name that leads to it.
    unnamed = listed - search.found - {command.absolute(command.source)}
    for includers, targets in (({command.cwd}, unnamed), (computed_in, everything if computed_in else ())):
        for name in _names_of(targets, {*folders, *includers}):
            for folder in includers:
                search.include(name, folder)

    present = search.found - everything
    digests = set(reads.values())
    for path in present:
        # `#pragma once` skips a link to, or a copy of, a file that was read, and may not list it.
        if os.access(path, os.R_OK) and (path in probed or digest(path) in digests):
            reads[path] = digest(path)
    return Reads(reads, search.absent, present - reads.keys())


def included(
    text: bytes, beside: str, folders: list[str], but: Iterable[str] = ()
) -> Iterator[tuple[str, int]]:
    """Each file that `text` includes, directly or not, whatever its conditions say; and its size."""
    search, seen = _Search(folders), set(but)
    queue = [(text, beside)]
    for content, folder in queue:
        for _, quoted, angled in DIRECTIVE.findall(content):
            for path in search.include(os.fsdecode(quoted or angled), folder if quoted else None):
                if path not in seen:
                    seen.add(path)
                    queue.append((_read(path), os.path.dirname(path)))
                    yield path, len(queue[-1][0])


def check_unchanged(found: Reads, tools: dict[str, str], since_ns: int) -> None:
    """Raises Changed if an input is newer than the compile. Call it after hashing, to vouch for the digests.

    `tools` were hashed before the compile, so a new ctime alone, as from a new hard link, can pass.
    """
    for path in [*found.reads, *found.present, *tools]:
        try:
            status = os.lstat(path)
            times = [status.st_ctime_ns]
            if stat.S_ISLNK(status.st_mode):
                times.append(os.stat(path).st_ctime_ns)
        except OSError:
            raise Changed(path) from None
        # A time in the future comes from a file server's clock, and would never pass.
        touched = any(since_ns < changed <= time.time_ns() for changed in times)
        if touched and digests.of_file(path) != tools.get(path):
            raise Changed(path)


def _names_of(paths: Iterable[str], folders: set[str]) -> set[str]:
    prefixes = [folder.rstrip("/") + "/" for folder in folders]
    return {path.removeprefix(prefix) for path in paths for prefix in prefixes if path.startswith(prefix)}


def _read(path: str) -> bytes:
    try:
        return files.read(path)
    except FileNotFoundError:
        raise Changed(path) from None

"""Whether a process runs the installed files, judged by the bytes in its memory.

Paths and inodes mislead: `(deleted)` also shows for identical bytes and is absent after a move, and on
overlayfs a file that was copied over keeps its inode while the old code runs.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from buildkit.base import elf
from buildkit.base.errors import BuildkitError
from buildkit.install.processes import Mapping, Process
from buildkit.model.gate import Finding

_CHUNK = 1 << 22
_BUILD_ID = (b"GNU", 3)
# A process's start is known to a clock tick, rounded down.
TICK_S = 0.01


@dataclass
class Extension:
    """The installed libraries, and their package."""

    libraries: list[str]
    package: str
    installed_at: float
    # For a library's path, the ids and files of the stored builds that have it.
    known: Callable[[str], Iterable[tuple[int, os.PathLike[str]]]]
    # What Python may import besides the package's own .py files.
    other_files: Iterable[str] = ()

    def copies(self, process: Process) -> Iterator[tuple[str, Mapping, bool]]:
        """Each mapped copy of a library, and whether it is this environment's, wherever it was moved."""
        site = os.path.dirname(self.package)
        for library in self.libraries:
            inner, file = os.path.split(os.path.relpath(library, site))
            top, slash, rest = inner.partition("/")
            # pip moves a package that it removes to `~ackage`.
            folder = rf"/(?:{re.escape(top)}(?:[.~-][^/]*)?|~[^/]*)" if top else ""
            copy = re.compile(rf"(.*){folder}{re.escape(f'{slash}{rest}/' + file.partition('.')[0])}\.[^/]*")
            seen = set()
            for mapping in process.mappings or ():
                match = copy.fullmatch(mapping.path)
                # A small library's later segments can map its first page again.
                if (match or mapping.path == library) and (mapping.path, mapping.inode) not in seen:
                    seen.add((mapping.path, mapping.inode))
                    yield library, mapping, (not match or match[1] == site) and process.shares(site)

    def stand_ins(self, process: Process) -> Iterator[tuple[str, Mapping]]:
        """Helper libraries from elsewhere. The loader finds one by its name, so LD_LIBRARY_PATH may give any copy."""
        helpers = {_stem(path): path for path in self.libraries if os.path.basename(path).startswith("lib")}
        seen = {mapping.path for _, mapping, ours in self.copies(process) if ours}
        for mapping in process.mappings or ():
            if _stem(mapping.path) in helpers and mapping.path not in seen:
                seen.add(mapping.path)
                yield helpers[_stem(mapping.path)], mapping

    @functools.cached_property
    def last_change(self) -> tuple[float, str]:
        """When a file that Python may import later last changed, and which."""
        walked = (f"{top}/{name}" for top, _, names in os.walk(self.package) for name in names)
        changes = [(0.0, "")]
        for path in (*(path for path in walked if path.endswith(".py")), *self.other_files):
            try:
                changes.append((os.lstat(path).st_ctime, path))
            except OSError:
                changes.append((self.installed_at, path))
        when, path = max(changes)
        return when, os.path.relpath(path or self.package, os.path.dirname(self.package))


def judge(process: Process, extension: Extension, *, any_copy: bool = False) -> Finding | None:
    """What a process runs, in words that follow its name; None if it has no library of ours.

    With `any_copy`, a library from another folder fails it.
    """
    findings = []
    for library, mapping, ours in extension.copies(process):
        if ours:
            findings.append(_judge_library(process, mapping, library, extension))
        elif any_copy:
            findings.append(Finding("fail", f"runs another installation's {mapping.path}"))
    if not findings:
        return None
    for library, mapping in extension.stand_ins(process):
        finding = _judge_library(process, mapping, library, extension)
        findings.append(finding._replace(text=f"{finding.text}, from {mapping.path}"))
    if process.started < extension.installed_at and process.started + TICK_S < extension.last_change[0]:
        text = f"started before {extension.last_change[1]} changed, so it runs a mix of Python files"
        findings.append(Finding("fail", text))
    for status in ("fail", "unproven"):
        if worst := next((finding for finding in findings if finding.status == status), None):
            return worst
    return Finding("pass", f"runs the pinned {', '.join(finding.text for finding in findings)}")


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".so")[0]


def _judge_library(process: Process, mapping: Mapping, library: str, extension: Extension) -> Finding:
    name = os.path.basename(library)
    same, how = _holds(process, mapping, Path(library))
    if not how:
        same, how = _is_same_file(process, mapping, library), "by its inode, as not all of it may be read"
    if same is None:
        text = f"maps {name}, which was written since it started, and not all of it may be read"
        return Finding("unproven", text)
    if same:
        return Finding("pass", f"{name} ({how})")
    for build, stored in extension.known(library):
        if _holds(process, mapping, Path(stored))[0]:
            return Finding("fail", f"still runs build {build}")
    return Finding("fail", f"still runs an older {name} ({how})")


def _holds(process: Process, mapping: Mapping, file: Path) -> tuple[bool | None, str]:
    """Whether the mapping is of this file's bytes, and how that was seen: empty if we may not look."""
    try:
        image = elf.load(file)
    except (OSError, BuildkitError):
        return False, "the file is gone"
    try:
        if not _in_memory(process, mapping, image):
            return False, "by its memory"
    except (PermissionError, FileNotFoundError):
        return _by_mapped_file(process, mapping, image)
    # Initial values of variables are not among the read-only bytes, but a build ID covers them.
    if any(note[:2] == _BUILD_ID for note in image.notes()) or _is_same_file(process, mapping, str(file)):
        return True, "by its memory"
    same, _ = _by_mapped_file(process, mapping, image)
    return same, "by the mapped file"


def _in_memory(process: Process, mapping: Mapping, image: elf.Elf) -> bool:
    with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
        for address, content in image.read_only_segments():
            for offset in range(0, len(content), _CHUNK):
                expected = bytes(content[offset : offset + _CHUNK])
                try:
                    if os.pread(memory.fileno(), len(expected), mapping.start + address + offset) != expected:
                        return False
                except PermissionError:
                    raise
                except OSError:
                    return False
    return True


def _by_mapped_file(process: Process, mapping: Mapping, image: elf.Elf) -> tuple[bool | None, str]:
    with contextlib.suppress(OSError, BuildkitError):
        path = Path(f"/proc/{process.pid}/map_files/{mapping.start:x}-{mapping.end:x}")
        mapped, status = elf.load(path).data, path.stat()
        spans = (slice(at, at + _CHUNK) for at in range(0, max(len(mapped), len(image.data)), _CHUNK))
        same = all(bytes(mapped[span]) == bytes(image.data[span]) for span in spans)
        # On overlayfs this shows a file that was written over the mapped one.
        if not same or status.st_mtime <= process.started + TICK_S:
            return same, "by the mapped file"
    return None, ""


def _is_same_file(process: Process, mapping: Mapping, path: str) -> bool | None:
    """Whether a mapping is of this file; None if that was written since, perhaps over the mapped one."""
    if mapping.deleted or mapping.path != path or not os.path.exists(path):
        return False
    return os.stat(path).st_ctime <= process.started + TICK_S or None

"""Keeps each download as it arrived, so that a configure that starts from nothing needs no network.

fetch.cmake does that for FetchContent, `git_wrapper` for `git clone`, and this for `file(DOWNLOAD)`.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from buildkit.backends.cmake.trace import Download
from buildkit.backends.ninja.tree import Tree
from buildkit.base import cachefile, digests, files

_INDEX = "index"
_VERSIONS_KEPT = 3


def check(tree: Tree) -> None:
    """Removes the copies that are damaged or were never finished."""
    folder = tree.project.work.fetched
    sealed: dict[str, str] = cachefile.load(folder / _INDEX) or {}
    for entry in _entries(folder):
        if sealed.get(entry.name) != _digest(tree, entry):
            files.remove_tree(entry)
            if entry.name in sealed:
                tree.events.say("repaired", f"the kept download {entry.name} was damaged: fetching it again")


def seal(tree: Tree) -> None:
    """Notes what the copies hold. Each is named NAME-KEY, and the oldest of a name go."""
    folder, sealed = tree.project.work.fetched, dict[str, str]()
    for entry in sorted(_entries(folder), key=lambda entry: -entry.stat().st_mtime):
        name = entry.name.rpartition("-")[0]
        if (
            sum(other.rpartition("-")[0] == name for other in sealed) >= _VERSIONS_KEPT
            or entry.suffix == ".part"
        ):
            files.remove_tree(entry)
        else:
            sealed[entry.name] = _digest(tree, entry)
    if sealed:
        cachefile.save(folder / _INDEX, sealed)


def keep(tree: Tree, downloads: Iterable[Download]) -> None:
    for download in downloads:
        if _has_content(download.path):
            files.write_if_changed(_copy_of(tree, download), Path(download.path).read_bytes())


def failed_but_kept(tree: Tree, downloads: Iterable[Download]) -> set[Download]:
    return {each for each in downloads if not _has_content(each.path) and _copy_of(tree, each).exists()}


def put_in_place(tree: Tree, downloads: Iterable[Download]) -> None:
    """CMake skips a download whose file has the expected hash, and so does a project that tests for it."""
    for download in downloads:
        os.makedirs(os.path.dirname(download.path), exist_ok=True)
        shutil.copy(_copy_of(tree, download), download.path)


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.glob("*") if entry.name != _INDEX]


def _digest(tree: Tree, entry: Path) -> str:
    root = len(str(entry))
    return digests.of_names(f"{path[root:]} {tree.known.file(path)}" for path in files.below(entry))


def _copy_of(tree: Tree, download: Download) -> Path:
    name = f"{digests.of_bytes(os.path.basename(download.path))[:8]}-{digests.of_bytes(download.source)[:16]}"
    return tree.project.work.fetched / name / "file"


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0

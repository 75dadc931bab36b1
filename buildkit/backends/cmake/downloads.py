"""Keeps what `file(DOWNLOAD)` fetched, for a day without network. fetch.cmake does that for FetchContent."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from buildkit.backends.cmake.trace import Download
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files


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


def _copy_of(tree: Tree, download: Download) -> Path:
    name = f"{digests.of_bytes(os.path.basename(download.path))[:8]}-{digests.of_bytes(download.source)[:16]}"
    return tree.project.work.fetched / name / "file"


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0

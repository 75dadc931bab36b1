"""Finds out which files of the overlay a step read, through their access times.

CMake and Ninja know only the inputs that were declared to them. A generator script that imports a
module, or opens a table, reads more. The overlay is ours, so its access times can be zeroed before
a step, and whatever has one afterwards was read, by whichever process.
"""

import contextlib
import os
import re
from collections.abc import Iterable

from buildkit.base import files
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.project import environment
from buildkit.project.fingerprints import Fingerprints

_PROSE = (".md", ".rst", ".png", ".jpg", ".svg", ".gif", ".pdf", ".log")


class Reads:
    """Starts watching when it is made."""

    def __init__(self, project: Project, prints: Fingerprints) -> None:
        self._project = project
        self._root = f"{project.work.overlay}/"
        self._keys = list(dict.fromkeys(prints.folder_keys("./")))
        for key in self._was_read(self._keys):
            self._zero(key)
        (project.work.overlay / "CMakeLists.txt").read_bytes()
        self._recorded = bool(self._was_read(["./CMakeLists.txt"]))
        self._zero("./CMakeLists.txt")

    def keys(self) -> list[str]:
        if self._recorded:
            return self._was_read(self._keys)
        # On a noatime mount, assume that everything was read that a build plausibly could.
        package = f"./{self._project.package_dir}/"
        return [
            key
            for key in self._keys
            if not (key.startswith(package) or key.endswith((*SOURCE_SUFFIXES, *_PROSE)))
        ]

    def _was_read(self, keys: list[str]) -> list[str]:
        found = []
        for key in keys:
            try:
                if os.stat(self._root + key).st_atime_ns:
                    found.append(key)
            except (FileNotFoundError, NotADirectoryError):
                continue
        return found

    def _zero(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._root + key, ns=(0, os.stat(self._root + key).st_mtime_ns))


def named_variables(project: Project, keys: Iterable[str]) -> set[str]:
    """The keys of the variables that these CMake files and scripts ask the environment for."""
    patterns, names = project.preset.environment.if_named, set()
    for key in keys:
        path = project.work.overlay / key
        if key.endswith((".cmake", "CMakeLists.txt", ".py", ".sh")) and path.is_file():
            text = files.read_text(path)
            if key.endswith((".py", ".sh")):
                names.update(re.findall(r"[\"'${]([A-Z]\w+)", text))
            else:
                names.update(re.findall(r"ENV\{(\w+)\}", text))
                # A name that is put together at run time could be any of them.
                if key.startswith("./") and re.search(r"ENV\{\w*\$", text):
                    names.update(patterns)
    return {f"${name}" for name in environment.matching(names, patterns)}

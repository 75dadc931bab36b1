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
from buildkit.model.inputs import LOOKUP
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES, Snapshot
from buildkit.project import environment
from buildkit.project.fingerprints import Fingerprints

_PROSE = (".md", ".rst", ".png", ".jpg", ".svg", ".gif", ".pdf", ".log")
_FILE_NAME = re.compile(r"(?<![\w.+-])[\w+-][\w.+-]*\.[A-Za-z]\w{0,7}(?![\w.+-])")
_STRING = re.compile(r"""["'][\w./+-]+["']""")


class ReadWatcher:
    """Starts watching when it is made."""

    def __init__(self, project: Project, fingerprints: Fingerprints) -> None:
        self._project = project
        self._root = f"{project.work.overlay}/"
        self._keys = list(dict.fromkeys(fingerprints.folder_keys("./")))
        for key in self._was_read(self._keys):
            self._zero(key)
        (project.work.overlay / "CMakeLists.txt").read_bytes()
        self._recorded = bool(self._was_read(["./CMakeLists.txt"]))
        self._zero("./CMakeLists.txt")

    def keys(self) -> list[str]:
        if self._recorded:
            read = self._was_read(self._keys)
            scripts = (key for key in read if key.endswith((".py", ".sh")))
            return [*read, *(found for key in scripts for found in _named_by(self._root + key))]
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


def file_names(text: str) -> set[str]:
    """The keys of all files of the names that it spells out. A test for a missing file leaves no access time."""
    return {f".{LOOKUP}**/{name}" for name in _FILE_NAME.findall(text)}


def _named_by(script: str) -> set[str]:
    text = files.read_text(script)
    return file_names(text if script.endswith(".sh") else " ".join(_STRING.findall(text)))


def with_left_out(keys: Iterable[str]) -> list[str]:
    """Whoever lists a folder would see its ignored files too. The top one is listed for many other reasons."""
    return [f"{key[:-1]}{LOOKUP}*" if key.endswith("/") and key != "./" else key for key in keys]


def accessed(project: Project, snapshot: Snapshot) -> set[str]:
    """The files that were read since the last step began to be watched."""
    found = set()
    for name in snapshot.files:
        with contextlib.suppress(OSError):
            if os.stat(f"{project.work.overlay}/{name}").st_atime_ns:
                found.add(name)
    return found


def named_variables(project: Project, keys: Iterable[str]) -> set[str]:
    """The keys of the variables that these CMake files and scripts ask the environment for."""
    patterns, names = project.preset.environment.if_named, set()
    for key in keys:
        path = project.work.overlay / key
        if key.endswith((".cmake", "CMakeLists.txt", ".py", ".sh")) and LOOKUP not in key and path.is_file():
            text = files.read_text(path)
            if key.endswith((".py", ".sh")):
                names.update(re.findall(r"[\"'${]([A-Z]\w+)", text))
            else:
                names.update(re.findall(r"ENV\{(\w+)\}", text))
                # A name that is put together at run time could be any of them.
                if key.startswith("./") and re.search(r"ENV\{\w*\$", text):
                    names.update(patterns)
    return {f"${name}" for name in environment.matching(names, patterns)}

"""Finds out which files of the overlay a step read, through their access times.

A build system knows only the inputs that were declared to it. A generator script that imports a
module, or opens a table, reads more. The overlay is ours, so its access times can be zeroed before
a step, and whatever has one afterwards was read, by whichever process.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from buildkit.base import files, stats
from buildkit.model import inputs
from buildkit.model.inputs import FileContent, FolderNames, Input, Search, Variable
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.project import environment
from buildkit.project.fingerprints import Fingerprints
from buildkit.source.overlay import Overlay

_PROSE = (".md", ".rst", ".png", ".jpg", ".svg", ".gif", ".pdf", ".log")
_SCRIPTS = (".py", ".sh")
_FILE_NAME = re.compile(r"(?<![\w.+-])[\w+-][\w.+-]*\.[A-Za-z]\w{0,7}(?![\w.+-])")
_STRING = re.compile(r"""["'][\w./+-]+["']""")


class ReadWatch(NamedTuple):
    project: Project
    # In the overlay.
    paths: list[str]
    # Whether its disk records access times.
    works: bool

    def files(self) -> list[Input]:
        return [each for each in self.reads() if isinstance(each, FileContent)]

    def reads(self) -> list[Input]:
        """What was read since the start."""
        if not self.works:
            # Assume that everything was read that a build plausibly could.
            unlikely, package = (*SOURCE_SUFFIXES, *_PROSE), f"{self.project.package_dir}/"
            return [
                inputs.at(path)
                for path in self.paths
                if not (path.startswith(package) or path.endswith(unlikely))
            ]
        read = Overlay(self.project.work).accessed(self.paths)
        scripts = (f"{self.project.work.overlay}/{path}" for path in read if path.endswith(_SCRIPTS))
        return [*map(inputs.at, read), *(found for script in scripts for found in _named_by(script))]


def start(project: Project, fingerprints: Fingerprints) -> ReadWatch:
    paths = fingerprints.below("")
    for name in Overlay(project.work).accessed(paths):
        with contextlib.suppress(*stats.MISSING):
            os.utime(path := f"{project.work.overlay}/{name}", ns=(0, os.stat(path).st_mtime_ns))
    files.write(trial := project.work.path / "atime", "read")
    os.utime(trial, ns=(0, 1))
    trial.read_bytes()
    return ReadWatch(project, paths, works=bool(trial.stat().st_atime_ns))


def file_names(text: str) -> set[Input]:
    """All files of the names that it spells out. A test for a missing file leaves no access time."""
    return {Search("", f"**/{name}") for name in _FILE_NAME.findall(text)}


def _named_by(script: str) -> set[Input]:
    text = files.read_text(script)
    return file_names(text if script.endswith(".sh") else " ".join(_STRING.findall(text)))


def with_left_out(read: Iterable[Input]) -> list[Input]:
    """Whoever lists a folder would see its ignored files too. The top one is listed for many other reasons."""
    return [Search(each.path, "*") if isinstance(each, FolderNames) and each.path else each for each in read]


def named_variables(project: Project, read: Iterable[Input]) -> set[Input]:
    """The variables that these build files and scripts ask the environment for."""
    patterns, names = project.preset.environment.if_named, set()
    for file in (each for each in read if isinstance(each, FileContent)):
        if (
            file.path.endswith((".cmake", "CMakeLists.txt", *_SCRIPTS))
            and (path := project.work.overlay / file.path).is_file()
        ):
            text = files.read_text(path)
            if file.path.endswith(_SCRIPTS):
                names.update(re.findall(r"[\"'${]([A-Z]\w+)", text))
            else:
                names.update(re.findall(r"ENV\{(\w+)\}", text))
                # A name that is put together at run time could be any of them.
                if inputs.is_in_checkout(file) and re.search(r"ENV\{\w*\$", text):
                    names.update(patterns)
    return set(map(Variable, environment.matching(names, patterns)))

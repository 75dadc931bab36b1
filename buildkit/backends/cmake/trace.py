"""Reads CMake's trace for what it looked at and the File API does not list."""

import glob
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.cmake.searches import literal
from buildkit.base import mounts
from buildkit.model.inputs import CPU_FILE

_COMMANDS = re.compile(
    r'"cmd":"(file|execute_process|try_compile|try_run|if|elseif|while|include|fetchcontent_(declare|populate))"',
    re.IGNORECASE,
)
_FILE_READS = re.compile(r"READ|STRINGS|MD5|SHA.*|SIZE|COPY|COPY_FILE|INSTALL|ARCHIVE_EXTRACT")
_WRITE_KEYWORDS = ("OUTPUT_FILE", "ERROR_FILE", "DESTINATION", "WORKING_DIRECTORY")
_FILE_TESTS = ("EXISTS", "IS_DIRECTORY", "IS_SYMLINK", "IS_READABLE", "IS_WRITABLE", "IS_EXECUTABLE")


class Download(NamedTuple):
    # The call's URL and options.
    source: str
    path: str


class Trace:
    """Paths are absolute, and need not exist."""

    def __init__(self, overlay: Path) -> None:
        self._overlay = str(overlay)
        self.read: set[str] = set()
        # Each a folder, and a glob pattern that was looked for in it.
        self.lookups: set[tuple[str, str]] = set()
        self.downloads: set[Download] = set()
        # The commands that let a program loose on the sources, where it may test for any of them.
        self.programs: list[str] = []

    def load(self, trace: Path, cmake_root: str) -> "Trace":
        with trace.open(encoding="utf-8", errors="replace") as lines:
            for line in filter(_COMMANDS.search, lines):
                call = json.loads(line)
                command, file = call["cmd"].lower(), call["file"]
                words = [word for argument in call["args"] for word in argument.split(";")]
                # What CMake's own modules do matters where they do it with the project's files.
                if not file.startswith(cmake_root) or (command.startswith("try_") and self._overlay in line):
                    self._note(command, words, os.path.dirname(file))
        self.read = {path for path in self.read if path == CPU_FILE or not mounts.is_virtual(path)}
        self.lookups = {each for each in self.lookups if not mounts.is_virtual(f"{each[0]}/")}
        return self

    def _note(self, command: str, words: list[str], here: str) -> None:
        pairs = list(zip(["", *words], words, strict=False))
        given = [(before, _normal(word)) for before, word in pairs if word.startswith("/")]
        verb = words[0] if words else ""
        if command in ("if", "elseif", "while"):
            self.lookups.update(literal(path) for before, path in given if before in _FILE_TESTS)
        elif command == "include":
            self.read.update(path for _, path in given)
        elif command == "file" and verb.startswith("GLOB"):
            for before, word in pairs[2:]:
                if (
                    word
                    and before not in ("RELATIVE", "LIST_DIRECTORIES")
                    and not re.fullmatch("[A-Z_]+", word)
                ):
                    self._note_glob(_normal(os.path.join(here, word)), recursive=verb == "GLOB_RECURSE")
        elif command == "file" and verb == "DOWNLOAD":
            if (
                len(words) > 2
                and words[2].startswith(os.path.dirname(self._overlay))
                and "/fc-tmp/" not in here
            ):
                self.downloads.add(Download(repr(words), _normal(words[2])))
        elif command != "file" or _FILE_READS.fullmatch(verb):
            read = given[:1] if verb == "COPY_FILE" else given
            self.read.update(
                path for before, path in read if before not in _WRITE_KEYWORDS and os.path.isfile(path)
            )
            programs = [os.path.basename(word) for before, word in pairs if before == "COMMAND"]
            if command.startswith("try_") or (command == "execute_process" and set(programs) != {"git"}):
                self.programs += [" ".join(words)] * any(self._overlay in word for word in words)

    def _note_glob(self, pattern: str, *, recursive: bool) -> None:
        parts = pattern.split("/")
        plain = next((index for index, part in enumerate(parts[:-1]) if glob.has_magic(part)), len(parts) - 1)
        inner = [*parts[plain:-1], *(["**"] if recursive else []), parts[-1]]
        self.lookups.add(("/".join(parts[:plain]) or "/", "/".join(inner)))


def _normal(path: str) -> str:
    return os.path.normpath(re.sub("^/+", "/", path))

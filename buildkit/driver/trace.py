"""Reads CMake's trace for the paths that it looked at and that the File API does not list."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from buildkit.project.fingerprints import CPU

_COMMANDS = re.compile(r'"cmd":"(file|execute_process|if|elseif|include)"', re.IGNORECASE)
_FILE_READS = re.compile(r"READ|STRINGS|MD5|SHA.*|SIZE|COPY|COPY_FILE|INSTALL")
_WRITE_KEYWORDS = ("OUTPUT_FILE", "ERROR_FILE", "DESTINATION", "WORKING_DIRECTORY")
_VOLATILE = ("/proc/", "/sys/", "/dev/")


def paths(trace: Path, cmake_root: str) -> set[str]:
    """Absolute paths, which need not exist. One with a trailing slash is a folder that was listed."""
    found: set[str] = set()
    with trace.open(encoding="utf-8", errors="replace") as lines:
        for line in filter(_COMMANDS.search, lines):
            call = json.loads(line)
            if not call["file"].startswith(cmake_root):
                words = [word for argument in call["args"] for word in argument.split(";")]
                found.update(_looked_at(call["cmd"].lower(), words))
    return {path for path in found if path == CPU or not path.startswith(_VOLATILE)}


def _looked_at(command: str, words: list[str]) -> Iterator[str]:
    given = [
        (before, os.path.normpath(word))
        for before, word in zip(["", *words], words, strict=False)
        if word.startswith("/")
    ]
    verb = words[0] if words else ""
    if command in ("if", "elseif", "include"):
        for before, path in given:
            if (command == "include" or before in ("EXISTS", "IS_DIRECTORY")) and not os.path.isdir(path):
                # Whichever of the two appears, the answer changes.
                yield from (path, f"{path}/")
    elif command == "file" and verb.startswith("GLOB"):
        for before, pattern in given:
            if before != "RELATIVE":
                folder = os.path.dirname(re.split(r"[*?\[]", pattern)[0])
                below = (top for top, _, _ in os.walk(folder)) if verb == "GLOB_RECURSE" else ()
                yield from (f"{listed}/" for listed in (folder, *below))
    elif command == "execute_process" or (command == "file" and _FILE_READS.fullmatch(verb)):
        read = given[:1] if verb == "COPY_FILE" else given
        yield from (path for before, path in read if before not in _WRITE_KEYWORDS and os.path.isfile(path))

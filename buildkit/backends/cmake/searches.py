"""Reads what `--debug-find` prints: where find_path, find_library, find_package and their like looked."""

import glob
import os
import re
from collections.abc import Iterator

from buildkit.project.lookups import Disk

_HEADING = re.compile(r"CMake Debug Log(?: at (.*):\d+ \((\w+)\))?:")
_ALTERNATIVES = re.compile(r"\(([^()]*)\)")
_CONFIG_FILE = re.compile(r"/([^/]+)Config\.cmake$")
# Where find_package looks below a prefix for a folder or a file that is named after the package.
_BELOW_PREFIX = ("", "lib/", "lib64/", f"lib/{os.uname().machine}-linux-gnu/", "share/")


class Searches:
    def __init__(self) -> None:
        # Each call's file, its command, and the paths that it printed.
        self._calls: list[tuple[str, str, list[str]]] = []
        self._is_inside = False

    def takes(self, line: str) -> bool:
        """Whether this line of CMake's output is such a report's. Lines must come in order."""
        if heading := _HEADING.fullmatch(line):
            self._calls.append((heading[1] or "", (heading[2] or "").lower(), []))
            self._is_inside = True
        elif line and not line.startswith((" ", "Call Stack")):
            self._is_inside = False
        elif self._is_inside and line.startswith("    /"):
            self._calls[-1][2].append(re.sub("/+", "/", line.strip()))
        return self._is_inside

    def lookups(self, cmake_root: str, disk: Disk) -> Iterator[tuple[str, str]]:
        """Each as a folder and a glob pattern. The tools that CMake finds for itself are watched otherwise."""
        for file, command, paths in self._calls:
            if file.startswith(cmake_root) and not os.path.basename(file).startswith("Find"):
                continue
            names = {found[1] for path in paths if (found := _CONFIG_FILE.search(path))}
            for path in paths:
                if command != "find_package" or path.endswith((".cmake", ".cps")):
                    yield from map(literal, _spelled_out(path) if command == "find_library" else [path])
                else:
                    yield literal(path)
                    for name in names:
                        yield from _below_prefix(os.path.join(path, ""), name, disk)


def literal(path: str) -> tuple[str, str]:
    folder, name = os.path.split(os.path.normpath(path))
    return folder, glob.escape(name)


def _spelled_out(pattern: str) -> Iterator[str]:
    """From `/usr/lib/libm(\\.so|\\.a)`."""
    folder, name = os.path.split(pattern)
    if choice := _ALTERNATIVES.search(name):
        for each in choice[1].split("|"):
            yield from _spelled_out(f"{folder}/{name[: choice.start()]}{each}{name[choice.end() :]}")
    else:
        yield os.path.join(folder, name.replace("\\", ""))


def _below_prefix(prefix: str, name: str, disk: Disk, depth: int = 2) -> Iterator[tuple[str, str]]:
    pattern = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else glob.escape(c) for c in name) + "*"
    for folder in (f"{prefix}{part}{inner}" for part in _BELOW_PREFIX for inner in ("", "cmake/")):
        yield os.path.normpath(folder), pattern
        for found in disk.matches(folder, pattern) if depth else ():
            if found.endswith("/"):
                yield from _below_prefix(found, name, disk, depth - 1)

"""Finds the inputs of a run of CMake. Its trace and `--debug-find` tell what the File API does not."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.cmake import file_api
from buildkit.backends.ninja import commands
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files, mounts
from buildkit.model import inputs
from buildkit.model.inputs import CPU_FILE, CpuFeatures, FileContent, FolderNames, Input, Search, SourceNames
from buildkit.project.fingerprints import Disk
from buildkit.source.overlay import PRESETS

_NATIVE = re.compile(r"-m(arch|cpu|tune)=native")
_HEADING = re.compile(r"CMake Debug Log(?: at (.*):\d+ \((\w+)\))?:")
_ALTERNATIVES = re.compile(r"\(([^()]*)\)")
_CONFIG_FILE = re.compile(r"/([^/]+)Config\.cmake$")
# Where find_package looks below a prefix for a folder or a file that is named after the package.
_BELOW_PREFIX = ("", "lib/", "lib64/", f"lib/{os.uname().machine}-linux-gnu/", "share/")
_COMMANDS = re.compile(
    r'"cmd":"(file|execute_process|try_compile|try_run|if|elseif|while|include|fetchcontent_(declare|populate))"',
    re.IGNORECASE,
)
_FILE_READS = re.compile(r"READ|STRINGS|MD5|SHA.*|SIZE|COPY|COPY_FILE|INSTALL|ARCHIVE_EXTRACT")
_WRITE_KEYWORDS = ("OUTPUT_FILE", "ERROR_FILE", "DESTINATION", "WORKING_DIRECTORY")
_FILE_TESTS = ("EXISTS", "IS_DIRECTORY", "IS_SYMLINK", "IS_READABLE", "IS_WRITABLE", "IS_EXECUTABLE")
_TOOLS = re.compile(r"CMAKE_(\w+_COMPILER|LINKER|AR|RANLIB|STRIP)")
# `include(NAME)` searches CMAKE_MODULE_PATH, and leaves no trace of where.
_MODULES = Search("", "**/*.cmake")


class Searches:
    """Reads what `--debug-find` prints: where find_path, find_library, find_package and their like looked."""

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
        """The searches, each as a folder and a glob pattern. CMake's own tools are watched otherwise."""
        for file, command, paths in self._calls:
            if file.startswith(cmake_root) and not os.path.basename(file).startswith("Find"):
                continue
            names = {found[1] for path in paths if (found := _CONFIG_FILE.search(path))}
            for path in paths:
                if command != "find_package" or path.endswith((".cmake", ".cps")):
                    yield from map(_literal, _spelled_out(path) if command == "find_library" else [path])
                else:
                    yield _literal(path)
                    for name in names:
                        yield from _below_prefix(os.path.join(path, ""), name, disk)


def _literal(path: str) -> tuple[str, str]:
    folder, name = os.path.split(os.path.normpath(path))
    return folder, glob.escape(name)


def _spelled_out(pattern: str) -> Iterator[str]:
    """Each path that a pattern such as `/usr/lib/libm(\\.so|\\.a)` stands for."""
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


class Download(NamedTuple):
    # The call's URL and options.
    source: str
    path: str


class Trace:
    """What the traced commands looked at. Paths are absolute, and need not exist."""

    def __init__(self, overlay: Path) -> None:
        self._overlay = str(overlay)
        self.read: set[str] = set()
        # Each a folder, and a glob pattern that was looked for in it.
        self.lookups: set[tuple[str, str]] = set()
        self.downloads: set[Download] = set()
        # The commands that let a program loose on the sources, where it may test for any of them.
        self.programs: list[str] = []

    def load(self, trace: Path, cmake_root: str) -> None:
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

    def _note(self, command: str, words: list[str], here: str) -> None:
        pairs = list(zip(["", *words], words, strict=False))
        given = [(before, _normal(word)) for before, word in pairs if word.startswith("/")]
        verb = words[0] if words else ""
        if command in ("if", "elseif", "while"):
            self.lookups.update(_literal(path) for before, path in given if before in _FILE_TESTS)
        elif command == "include":
            self.read.update(path for _, path in given)
        elif command == "file" and verb.startswith("GLOB"):
            for before, word in pairs[2:]:
                is_keyword = re.fullmatch("[A-Z_]+", word)
                if word and not is_keyword and before not in ("RELATIVE", "LIST_DIRECTORIES"):
                    self._note_glob(_normal(os.path.join(here, word)), recursive=verb == "GLOB_RECURSE")
        elif command == "file" and verb == "DOWNLOAD":
            is_in_work_dir = len(words) > 2 and words[2].startswith(os.path.dirname(self._overlay))
            if is_in_work_dir and "/fc-tmp/" not in here:
                self.downloads.add(Download(repr(words), _normal(words[2])))
        elif command != "file" or _FILE_READS.fullmatch(verb):
            named = given[:1] if verb == "COPY_FILE" else given
            read = (path for before, path in named if before not in _WRITE_KEYWORDS)
            self.read.update(filter(os.path.isfile, read))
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


def inputs_of(tree: Tree, trace: Trace, accessed: list[Input], *, succeeded: bool) -> set[Input]:
    """The inputs of a configure. `accessed` is what was read in the overlay, by whichever process."""
    searches, inputs_at = set(commands.searches(tree, trace.lookups)), tree.fingerprints.inputs_at
    own_searches = [search for search in searches if inputs.is_in_checkout(search)]
    if not trace.programs:
        # Listing these was CMake's own search, for which the pattern is the finer input.
        listed = {search.path for search in own_searches}
        below = tuple(search.path for search in own_searches if "/" in search.pattern)
        folders = (each for each in accessed if isinstance(each, FolderNames))
        searched = {each for each in folders if each.path in listed or each.path.startswith(below)}
        accessed = [each for each in accessed if each not in searched]
    found = {*commands.with_left_out(accessed), *searches, *inputs_at(trace.read - {CPU_FILE})}
    found |= {_MODULES, FileContent(PRESETS)}
    if trace.programs:
        found |= {SourceNames(), *commands.file_names(" ".join(trace.programs))}
    if succeeded:
        reply = file_api.Reply(tree.folder)
        tools = (path for name, path in reply.cache().items() if _TOOLS.fullmatch(name))
        found |= inputs_at([*reply.cmake_inputs(), *filter(os.path.isabs, tools)])
    if CPU_FILE in trace.read or (succeeded and _NATIVE.search(files.read_text(tree.folder / "build.ninja"))):
        found.add(CpuFeatures())
    looked_for = (search.path + search.pattern for search in own_searches)
    if any(".git" in path.split("/") for path in looked_for) and not tree.fingerprints.snapshot.no_git:
        tree.events.warn(
            "CMake looks for .git, which its copy of the sources lacks, so a version stamp may be missing. "
            "Running git, without that test, gives the checkout's answer"
        )
    return found | commands.named_variables(tree, found)

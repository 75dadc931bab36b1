"""Reads Ninja's files: the build.ninja of a configure, from which ours is derived, and the log of what ran.

Rules and variables are named as CMake's generator names them, whichever backend wrote the file.
"""

import functools
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests, files
from buildkit.model.preset import Preset
from buildkit.probes import hipify

# Under another name, Ninja never reconfigures behind buildkit's back.
DERIVED = "buildkit.ninja"
# Empty while hipify is to run, and `true` once it has: its target is dirty in every Ninja call.
SKIP_HIPIFY = "BUILDKIT_SKIP_HIPIFY"

_STATEMENT = re.compile(r"^build ((?:[^$:\n]|\$.)+): (\S+)(.*)\n((?:  .*\n)*)", re.MULTILINE)
_HIP_RULE = "HIP_COMPILER__"
_PATH = re.compile(r"(?:[^$ ]|\$.)+")
_HIPIFY_CALL = re.compile(r'(?<=&& )("[^"]+"|\S+) ("[^"]*/hipify\.py"|\S*/hipify\.py)(?= .*-p )(?= .*-o )')
_HEADER = re.compile(rb"# ninja log v(\d{1,4})\n")
_ENTRY = re.compile(rb"^(\d{1,12})\t(\d{1,12})\t(-?\d{1,20})\t([^\t\n]+)\t([0-9a-f]{1,16})\n", re.MULTILINE)
_VERSIONS = range(5, 8)


class Edge(NamedTuple):
    rule: str
    # As Ninja spells them: relative to the build tree, or absolute.
    outputs: list[str]
    inputs: list[str]
    variables: dict[str, str]
    # Those of `inputs` whose change makes it run again. The others only have to come first.
    needed: list[str]

    @property
    def name(self) -> str:
        """Its first output, by which a command is known."""
        return self.outputs[0]

    @property
    def is_compile(self) -> bool:
        """Whether it runs through the shim."""
        return "_COMPILER__" in self.rule and "LAUNCHER" in self.variables

    @property
    def is_link(self) -> bool:
        return "_LINKER__" in self.rule

    @property
    def is_custom(self) -> bool:
        return self.rule == "CUSTOM_COMMAND"

    @property
    def is_hipify(self) -> bool:
        return self.is_custom and bool(_HIPIFY_CALL.search(self.variables["COMMAND"]))

    @property
    def is_generator(self) -> bool:
        return self.is_custom and not self.is_hipify

    @property
    def command_digest(self) -> str:
        return digests.of_bytes(repr((self.rule, self.outputs, self.variables)))

    def archs(self, preset: Preset) -> list[str]:
        """The archs that a compile's command asks for."""
        if not preset.arch:
            return []
        flags = self.variables.get("FLAGS", "")
        for pattern, replacement in preset.arch.shorthands:
            flags = re.sub(pattern, replacement, flags)
        return sorted(set(re.findall(preset.arch.flag, flags)))

    def words(self, *names: str) -> list[str]:
        text = " ".join(value for name, value in self.variables.items() if name in names)
        try:
            return shlex.split(text)
        except ValueError:
            return text.split()


class Graph:
    def __init__(self, build: Path, text: str) -> None:
        self._build, self.text = build, text
        self._producers: dict[str, Edge] = {}
        self._compiles: dict[str, Edge] = {}  # By their statements.
        for found in _STATEMENT.finditer(self.text):
            outputs, rule, inputs, body = found.groups()
            assignments = (line.strip().partition(" = ") for line in body.splitlines())
            variables = {name: _unescape(value) for name, _, value in assignments}
            edge = Edge(rule, _paths(outputs), _paths(inputs), variables, _paths(inputs.partition(" || ")[0]))
            self._producers.update((self.absolute(output), edge) for output in edge.outputs)
            if edge.is_compile:
                self._compiles[found[0]] = edge

    @classmethod
    def read(cls, build: Path) -> "Graph":
        return cls(build, os.fsdecode(files.read(build / "build.ninja")))

    @functools.cached_property
    def rules(self) -> list[tuple[str, str]]:
        """Each rule's name and text."""
        included = re.findall(r"^include (.*)$", self.text, re.MULTILINE)
        whole = "\n".join([self.text, *(files.read_text(self.absolute(path)) for path in included)])
        return re.findall(r"^rule (.*)\n((?:  .*\n)*)", whole, re.MULTILINE)

    def absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._build, path))

    def makes(self, path: str) -> bool:
        edge = self._producers.get(self.absolute(path))
        return edge is not None and edge.rule != "phony"

    def edges(self) -> list[Edge]:
        return list({edge.name: edge for edge in self._producers.values()}.values())

    def outputs_of(self, edges: Iterable[Edge]) -> set[str]:
        return {self.absolute(path) for edge in edges for path in edge.outputs}

    def declared(self, edge: Edge) -> list[str]:
        """What a compile depends on besides its source, by OBJECT_DEPENDS."""
        return [self.absolute(path) for path in edge.needed[1:]]

    def edges_for(self, targets: Iterable[str]) -> list[Edge]:
        """Every command that these targets need."""
        found: dict[str, Edge] = {}
        pending = list(targets)
        while pending:
            edge = self._producers.get(self.absolute(pending.pop()))
            if edge and edge.name not in found:
                found[edge.name] = edge
                pending += reversed(edge.inputs)
        return [edge for edge in found.values() if edge.rule != "phony"]

    def source_of(self, edge: Edge) -> str:
        """The file that a compile is given, as an absolute path."""
        return self.absolute(edge.inputs[0])

    def derive(self, jobs: int, seconds: Callable[[Edge], float]) -> None:
        """Writes the Ninja file that buildkit runs, given the `seconds` that each compile should take."""
        wrapper = shlex.quote(hipify.__file__).replace("$", "$$")
        text = _HIPIFY_CALL.sub(lambda call: f"$${SKIP_HIPIFY} {call[1]} {wrapper} {call[2]}", self.text)
        text = _STATEMENT.sub(lambda found: "" if found[0] in self._compiles else found[0], text)
        # Ninja starts commands in the file's order, and the longest should start first. A HIP compile can use
        # several cores, so the build should end with those, but for the few that it may be waiting for.
        ordered = sorted(self._compiles, key=lambda statement: -seconds(self._compiles[statement]))
        last = set([each for each in ordered if self._compiles[each].rule.startswith(_HIP_RULE)][jobs:])
        ordered.sort(key=last.__contains__)
        files.write_if_changed(self._build / DERIVED, "\n".join([text, *ordered]))


def _paths(text: str) -> list[str]:
    # The variable spells each output of a custom command a second time, as an absolute path.
    words = (word for word in _PATH.findall(text) if "${cmake_ninja_workdir}" not in word)
    return [_unescape(word) for word in words if word not in ("|", "||", "|@")]


def _unescape(text: str) -> str:
    return re.sub(r"\$([ :$])", r"\1", text) if "$" in text else text


class LogEntry(NamedTuple):
    # Milliseconds from the start of the Ninja call that ran it.
    start: int
    end: int
    mtime: int
    command_hash: str


def parse_log(content: bytes) -> dict[str, LogEntry]:
    """The last entry for each output. Like Ninja, this passes over a line that a kill cut short."""
    if not is_known_version(content):
        return {}
    return {
        os.fsdecode(output): LogEntry(int(start), int(end), int(mtime), command.decode())
        for start, end, mtime, output, command in _ENTRY.findall(content)
    }


def read_log(build: Path) -> dict[str, LogEntry]:
    path = build / ".ninja_log"
    return parse_log(path.read_bytes()) if path.exists() else {}


def write_log(build: Path, entries: dict[str, LogEntry]) -> None:
    lines = [f"# ninja log v{_VERSIONS[-1]}\n"]
    lines += (f"{e.start}\t{e.end}\t{e.mtime}\t{name}\t{e.command_hash}\n" for name, e in entries.items())
    (build / ".ninja_log").write_bytes(os.fsencode("".join(lines)))


def is_known_version(log: bytes) -> bool:
    header = _HEADER.match(log)
    return bool(header and int(header[1]) in _VERSIONS)


def logged_since(before: dict[str, LogEntry], after: dict[str, LogEntry]) -> dict[str, LogEntry]:
    """What ran in between. Offsets would not do: Ninja rewrites the file now and then."""
    return {output: entry for output, entry in after.items() if before.get(output) != entry}

"""Runs the tree's own Ninja, and shows what the commands print in terms of the user's files."""

import difflib
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from buildkit.accelerate.diagnostics import COLOUR
from buildkit.backends.api import DownloadFailed
from buildkit.backends.ninja import graph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files, process
from buildkit.base.errors import Failure
from buildkit.project import advice

_STATUS = "[ninja] "
# Ninja counts from its own start, which comes a little after ours.
_STARTUP_S = 0.1
_FAILED = re.compile(r"FAILED: (?:\[code=\d+\] )?(.*?) ?$")
_ERROR = re.compile(r"\b(error|Error|undefined reference)\b")
_LOCATED_ERROR = re.compile(r"\S.*?:\d+(:\d+)?: (fatal )?error: ")
_QUOTE = re.compile(r" *[\d+]* \|( |$)")
# `file:12:3:`, `from file:12,` and nvcc's `file(12):`
_PLACE = re.compile(
    r"^(?P<lead>(?:In file included|\s+) from )?(?P<path>\S[^:(]*?)"
    r"(?::(?P<line>\d+)(?=[:,])|\((?P<nvcc>\d+)\)(?=:)|(?=: (?:In|At) ))"
)
_GUTTER = re.compile(r"^( *\d+)(?= \|)")


class FailedCommand(NamedTuple):
    """A command that failed. Ninja writes no log entry for it."""

    outputs: str
    command: str
    lines: list[str]


class NinjaRun(NamedTuple):
    started: float
    ran: dict[str, graph.LogEntry]
    failures: list[FailedCommand]
    output: str

    def span(self, name: str) -> tuple[float, float]:
        """When a command ran. Of one that failed, Ninja keeps no times."""
        if entry := self.ran.get(name):
            return self.started + entry.start / 1000, self.started + entry.end / 1000 + _STARTUP_S
        return self.started, time.time()


def run(
    tree: Tree,
    targets: list[str],
    jobs: int,
    keep_going: bool = False,
    on_finished: Callable[[str], None] = lambda description: None,
    on_output: Callable[[str], None] = lambda line: None,
    env: Mapping[str, str] = {},
) -> NinjaRun:
    """Runs Ninja. `on_finished` gets each command's description, and `on_output` then each line of it."""
    locations = Locations(tree)
    failures: list[FailedCommand] = []
    current: FailedCommand | None = None

    def on_line(line: str) -> None:
        nonlocal current
        tree.events.log(line)
        if line.startswith(_STATUS):
            current = None
            on_finished(line.removeprefix(_STATUS))
        elif failed := _FAILED.match(line):
            failures.append(current := FailedCommand(failed[1], "", []))
        elif current and not current.command:
            failures[-1] = current = current._replace(command=line)
        elif line.startswith("ninja: error: "):
            failures.append(FailedCommand("", "ninja", [locations.rewrite(line)]))
        elif not line.startswith("ninja: "):
            text = locations.rewrite(line)
            if current:
                current.lines.append(text)
            on_output(text)

    command = [str(tree.ninja), "-f", graph.DERIVED, f"-j{jobs}", f"-k{int(not keep_going)}", "--", *targets]
    tree.events.log(f"$ {process.quote(command)}")
    log, before = tree.folder / ".ninja_log", graph.read_log(tree.folder)
    if not before:
        files.remove_tree(log)
    started = time.time()
    ninja_env = tree.env | {"NINJA_STATUS": _STATUS, graph.SKIP_HIPIFY: "true", **env}
    done = process.stream(command, on_line, cwd=tree.folder, env=ninja_env)
    if done.code and not failures:
        lines = [f"ninja {process.describe_exit(done.code)}", *done.stdout.splitlines()[-5:]]
        failures.append(FailedCommand("", "ninja", lines))
    if not failures and log.exists() and not graph.is_known_version(log.read_bytes()):
        raise Failure("ninja-log", "Ninja wrote a log that buildkit cannot read", "Upgrade buildkit.")
    return NinjaRun(started, graph.logged_since(before, graph.read_log(tree.folder)), failures, done.stdout)


def tool(tree: Tree, *arguments: str) -> str:
    """What one of Ninja's tools, such as `deps`, prints."""
    command = [str(tree.ninja), "-f", graph.DERIVED, "-t", *arguments]
    return process.run(command, cwd=tree.folder, env=tree.env).check("ninja").stdout


def failure(result: NinjaRun, kind: str, *, shown: bool = False) -> Failure:
    """The error for a run that failed. If its output was `shown` already, it has only the first error."""
    lines = [line for failed in result.failures for line in failed.lines]
    first = next(filter(_ERROR.search, lines), lines[-1] if lines else result.failures[0].outputs)
    message = f"{kind} failed: {first}" if shown else f"{kind} failed:\n" + "\n".join(lines[-20:])
    error = DownloadFailed if advice.is_about_network("\n".join(lines)) else Failure
    found = error(kind, message, advice.for_failure(result.output, kind), diagnostics=lines)
    found.brief = f"{kind} failed: see above" if shown and lines else ""
    return found


class Locations:
    """Leads the places in a compiler's messages back to the user's files and lines."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._lines: dict[str, list[int]] = {}
        self._quoted: str | None = None

    def rewrite(self, text: str) -> str:
        """One line of a compiler's output, in terms of the user's files. Lines must come in order."""
        if place := _PLACE.match(text):
            folders = [str(self._tree.folder), *self._tree.state.folders]
            paths = (os.path.normpath(os.path.join(folder, place["path"])) for folder in folders)
            if path := next(filter(os.path.isfile, paths), None):
                self._quoted = path
                number = place["line"] or place["nvcc"]
                line = f":{self._line(path, int(number))}" if number else ""
                return f"{place['lead'] or ''}{self._shown(path)}{line}{text[place.end() :]}"
        elif (gutter := _GUTTER.match(text)) and self._quoted:
            return str(self._line(self._quoted, int(gutter[1]))).rjust(len(gutter[1])) + text[gutter.end() :]
        return text.replace(f"{self._tree.work.overlay}/", f"{self._tree.project.checkout}/")

    def _shown(self, path: str) -> str:
        if (found := self._tree.origin(path)) and found.path in self._tree.fingerprints.snapshot.files:
            path = f"{self._tree.project.checkout}/{found.path}"
        return files.relative_to(path, os.getcwd()) or path

    def _line(self, path: str, number: int) -> int:
        if path not in self._lines:
            origin = self._tree.in_overlay(path)
            translated = origin != path and os.path.isfile(origin)
            self._lines[path] = line_map(files.read_text(origin), files.read_text(path)) if translated else []
        lines = self._lines[path]
        return lines[number - 1] if 0 < number <= len(lines) else number


def line_map(original: str, generated: str) -> list[int]:
    """For each generated line, the number of the line that it came from."""
    before, after = (text.replace("hip", "cuda").split("\n") for text in (original, generated))
    numbers: list[int] = []
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        # hipify adds its lines in front, so a stretch that differs is lined up by its end.
        numbers += (max(end - (new_end - 1 - line), start + 1) for line in range(new_start, new_end))
    return numbers


class ShownErrors:
    """Keeps an error from being shown twice: by a second source with the header, or after an early look."""

    def __init__(self) -> None:
        # Each error's own line, with the lines of source that were quoted for it.
        self._shown: dict[str, set[str]] = {}
        self._quoted: set[str] | None = None

    def is_new(self, line: str) -> bool:
        """Whether to show this line of a compiler's output. Lines must come in order."""
        plain = COLOUR.sub(b"", line.encode(errors="replace")).decode()
        if _LOCATED_ERROR.match(plain):
            is_new = plain not in self._shown
            self._quoted = self._shown.setdefault(plain, set())
            return is_new
        if self._quoted is None or not _QUOTE.match(plain):
            self._quoted = None
            return True
        is_new = plain not in self._quoted
        self._quoted.add(plain)
        return is_new

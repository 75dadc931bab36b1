"""Runs the tree's own Ninja, and shows what the commands print in terms of the user's files."""

import json
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from buildkit.accelerate.diagnostics import COLOUR
from buildkit.backends.api import DownloadFailed
from buildkit.backends.ninja import graph
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files, process
from buildkit.base.errors import Failure
from buildkit.project import advice

_STATUS = "[ninja] "
# Ninja counts from its own start, which comes a little after ours.
_STARTUP_S = 0.1
_FAILED = re.compile(r"FAILED: (?:\[code=\d+\] )?(.*?) ?$")
_ERROR = re.compile(r"\b(error|Error|undefined reference)\b")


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
    *,
    jobs: int,
    env: Mapping[str, str] = {},
    keep_going: bool = False,
    on_finished: Callable[[str], None] = lambda description: None,
    on_output: Callable[[str], None] = lambda line: None,
) -> NinjaRun:
    """`on_finished` gets each command's description, and `on_output` then each line that it printed."""
    origins = Origins(tree)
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
            failures.append(FailedCommand("", "ninja", [origins.rewrite(line)]))
        elif not line.startswith("ninja: "):
            text = origins.rewrite(line)
            if current:
                current.lines.append(text)
            on_output(text)

    command = [
        str(tree.ninja),
        "-f",
        graph.DERIVED,
        f"-j{jobs}",
        f"-k{int(not keep_going)}",
        "--",
        *targets,
    ]
    tree.events.log(f"$ {process.quote(command)}")
    if not (before := graph.read_log(tree.folder)):
        files.remove_tree(tree.folder / ".ninja_log")
    started = time.time()
    ninja_env = tree.env | {"NINJA_STATUS": _STATUS, graph.SKIP_HIPIFY: "true", **env}
    done = process.stream(command, on_line, cwd=tree.folder, env=ninja_env)
    if done.code and not failures:
        failures.append(
            FailedCommand(
                "", "ninja", [f"ninja {process.describe_exit(done.code)}", *done.stdout.splitlines()[-5:]]
            )
        )
    if not failures and (tree.folder / ".ninja_log").exists() and not graph.is_log_readable(tree.folder):
        raise Failure("ninja-log", "Ninja wrote a log that buildkit cannot read", "Upgrade buildkit.")
    return NinjaRun(started, graph.logged_since(before, graph.read_log(tree.folder)), failures, done.stdout)


def commands(tree: Tree, edges: Sequence[graph.Edge]) -> dict[str, str]:
    """The command of each, by its first output, with the response files that Ninja would write spelled out."""
    rules = sorted({edge.rule for edge in edges})
    command = [str(tree.ninja), "-f", graph.DERIVED, "-t", "compdb", "-x", *rules]
    listing = process.run(command, cwd=tree.folder, env=tree.env).check("ninja").stdout
    listed = {os.path.normpath(tree.folder / entry["output"]): entry for entry in json.loads(listing)}
    return {
        edge.outputs[0]: listed[os.path.normpath(tree.folder / edge.outputs[0])]["command"] for edge in edges
    }


def discovered_inputs(tree: Tree, output: str) -> list[str]:
    """What a command's depfile named, which Ninja has taken into its own log."""
    command = [str(tree.ninja), "-f", graph.DERIVED, "-t", "deps", output]
    lines = process.run(command, cwd=tree.folder, env=tree.env).check("ninja").stdout.splitlines()
    return [line[4:] for line in lines if line.startswith("    ")]


def failure(result: NinjaRun, kind: str, *, shown: bool = False) -> Failure:
    """If the output was `shown` already, the message has only its first error, and the screen none."""
    lines = [line for failed in result.failures for line in failed.lines]
    first = next(filter(_ERROR.search, lines), lines[-1] if lines else result.failures[0].outputs)
    message = f"{kind} failed: {first}" if shown else f"{kind} failed:\n" + "\n".join(lines[-20:])
    error = DownloadFailed if advice.is_about_network("\n".join(lines)) else Failure
    found = error(kind, message, advice.for_failure(result.output, kind), diagnostics=lines)
    found.brief = f"{kind} failed: see above" if shown and lines else ""
    return found


# MERGED Keeps a compile error from being shown again: by a second source that shares the header, or after an early look.


_LOCATED_ERROR = re.compile(r"\S.*?:\d+(:\d+)?: (fatal )?error: ")
_QUOTE = re.compile(r" *[\d+]* \|( |$)")


class ShownErrors:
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

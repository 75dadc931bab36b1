"""Has each node of the cluster judge gates 3 to 5, and puts its findings beside this machine's."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from buildkit.base import stats
from buildkit.cluster import installs
from buildkit.cluster.link import Unreachable
from buildkit.cluster.messages import Answer, JudgeFiles, JudgeProcesses
from buildkit.install.processes import Process
from buildkit.model.gate import NOT_LOADED, Finding
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.session import Session

# Importing Ray opens no such log. Joining a cluster does.
_RAY_LOG = re.compile(r"/(session_[\w-]+)/logs/python-core-")
_CONFIG_LINE = re.compile(r"""^([\w-]+)\s*:\s*["']?([\w.]+)""", re.MULTILINE)
_SHORT = {
    "n": "nnodes",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpb": "data-parallel-backend",
}
_LARGEST_CONFIG = 1 << 16


class Span(NamedTuple):
    """A sign that a service reaches beyond this machine, whose processes then prove nothing."""

    process: Process
    # It continues a sentence that starts with the process.
    sign: str
    # How many must be seen to run the service. Ray's own list of nodes is complete.
    machines: int = 1
    ray_session: str = ""

    def unseen(self) -> Finding:
        fix = 'Set ray = "auto", or the cluster\'s address, under [cluster] in buildkit.toml.'
        if self.machines > 1:
            fix = f"Have every node of the service join a Ray cluster. {fix}"
        return Finding("unproven", f"{self.process} {self.sign}, and other nodes were not looked at", fix)


def spans_of(process: Process, *, is_server: bool) -> list[Span]:
    """The signs that a process works with other nodes. Only a server's options are known to be vLLM's."""
    found, options = [], _options(process, is_server=is_server)
    numbers = {name: int(value) for name, value in options.items() if value.isdecimal()}
    session, count = ray_session(process), numbers.get("nnodes", 1)
    if session or process.command.startswith("ray::"):
        found.append(Span(process, "is part of a Ray cluster", ray_session=session))
    elif "ray" in (options.get("distributed-executor-backend"), options.get("data-parallel-backend")):
        found.append(Span(process, "runs its workers through Ray"))
    if count > 1:
        found.append(Span(process, f"is one of {count} nodes", count))
    elif numbers.get("data-parallel-size-local", 1 << 30) < numbers.get("data-parallel-size", 1):
        found.append(Span(process, "has only some of the data-parallel ranks", 2))
    elif is_server and options.get("headless", "false").lower() != "false":
        found.append(Span(process, "is headless", 2))
    elif (count := _machines_by_ranks(process)) > 1:
        found.append(Span(process, f"is a rank on one of {count} nodes", count))
    return found


def ray_session(process: Process) -> str:
    return next((found[1] for path in process.open_files or () if (found := _RAY_LOG.search(path))), "")


def place(project: Project) -> str:
    """A name that two share if they see the same processes and the same environment."""
    return f"{stats.boot()} {os.readlink('/proc/self/ns/pid')} {project.installed}"


def _options(process: Process, *, is_server: bool) -> dict[str, str]:
    """A process's options by their long names. vLLM takes `_` for `-`, and reads more options from a YAML file."""
    words = [part for word in process.command.split() for part in word.split("=", 1)]
    dashes, pairs = "-" if is_server else "--", itertools.pairwise([*words, ""])
    given = {name.lstrip("-"): value for name, value in pairs if name.startswith(dashes)}
    if is_server and "config" in given:
        with contextlib.suppress(OSError):
            path = Path(process.link("cwd") or "/", given["config"])
            if path.is_file() and path.stat().st_size < _LARGEST_CONFIG:
                given = dict(_CONFIG_LINE.findall(path.read_text("utf-8-sig", "replace"))) | given
    return {_SHORT.get(name, name.replace("_", "-")): value for name, value in given.items()}


def _machines_by_ranks(process: Process) -> int:
    """The number of machines, as torchrun tells its workers."""
    variables = process.variables
    with contextlib.suppress(KeyError, ValueError, ZeroDivisionError):
        return -(-int(variables["WORLD_SIZE"]) // int(variables["LOCAL_WORLD_SIZE"]))
    return 1


class Verdicts:
    """What the nodes found when they judged one step. With no cluster, there is nothing."""

    def __init__(self, session: Session, record: Record, step: JudgeFiles | JudgeProcesses) -> None:
        self._has_cluster, self._place = bool(session.cluster), place(session.project)
        self._answers: dict[str, Answer] = {}
        self._unreachable: list[Finding] = []
        try:
            self._answers = installs.ask(session, step, record)
        except Unreachable as error:
            self._unreachable.append(Finding("unproven", error.message, error.hint))

    def findings(self, gate: int) -> Iterator[Finding]:
        yield from self._unreachable
        for name, answer in self._answers.items():
            if problem := answer.problem:
                yield Finding("unproven", f"node {name} was not judged: {problem.message}", problem.hint)
            for finding in answer.findings.get(gate, []):
                yield finding._replace(text=f"node {name}: {finding.text}")

    def with_processes_here(self, here: Iterable[Finding]) -> list[Finding]:
        """Gate 5's findings, here and there. This machine is usually a node too, and is then named once."""
        own = (answer for answer in self._answers.values() if answer.place == self._place)
        said = {finding for answer in own for finding in answer.findings[5]}
        there = list(self.findings(5))
        return [each for each in here if each not in said and not (there and each == NOT_LOADED)] + there

    def doubt(self, span: Span) -> Finding | None:
        """An unproven finding if the span's process may work with other nodes than those that were judged."""
        if not self._has_cluster:
            return span.unseen()
        answers = self._answers.values()
        fix = "Have ray under [cluster] name a cluster with all of the service's nodes."
        sessions = {answer.ray_session for answer in answers} - {""}
        if span.ray_session and sessions and span.ray_session not in sessions:
            text = f"{span.process} is part of another Ray cluster than the one judged"
            return Finding("unproven", text, fix)
        seen = {self._place, *(answer.place for answer in answers if answer.findings.get(5))}
        if len(seen) < span.machines:
            text = f"{span.process} {span.sign}, but only {len(seen)} was seen to run it"
            return Finding("unproven", text, fix)
        return None

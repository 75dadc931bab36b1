"""Starts workers, asks them questions, notices when one dies or hangs, and ends them.

A question is a line of JSON. Its answer is any number of such lines, of which the last has `done`.
"""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildkit.base import process
from buildkit.base.secrets import redact

# An answer's lines, merged. Under `death` are the `status` (crash or hang) and `detail` of one that broke off.
Facts = dict[str, Any]
# The first question, made from the workers' folder and a worker's rank.
Greeting = Callable[[Path, int], Mapping[str, Any]]

_START = (
    "import sys; sys.path[:] = [*sys.argv[2:], *filter(None, sys.path)]; "
    "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
)


def script_command(python: str, script: Path, *imports: Path) -> process.Command:
    """Runs a script with `imports` on `sys.path`, and neither its own folder nor the current one."""
    return [python, "-c", _START, script, *imports]


@dataclass
class _Worker:
    child: "subprocess.Popen[str]"
    unanswered: int = 0
    partial_line: bytes = b""

    def send(self, question: Mapping[str, Any]) -> None:
        assert self.child.stdin
        self.unanswered += 1
        unsent = json.dumps(question).encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):  # Its death is noticed when the answer is due.
            while unsent:
                unsent = unsent[os.write(self.child.stdin.fileno(), unsent) :]

    def take(self, chunk: bytes, facts: Facts) -> None:
        *lines, self.partial_line = (self.partial_line + chunk).split(b"\n")
        # A wrapper script or a sitecustomize may print before the worker takes over.
        for said in (json.loads(line) for line in lines if line.startswith(b'{"')):
            facts |= said
            self.unanswered -= "done" in said


@dataclass
class Supervisor:
    """Keeps `count` workers. If one dies, hangs or is no longer `healthy`, it ends them all."""

    command: process.Command
    env: Mapping[str, str]
    greeting: Greeting
    count: int = 1
    cwd: Path | None = None
    # The least timeout in each `step` that a worker may announce. Every answer begins in `start`.
    least_timeouts: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._workers: list[_Worker] = []
        # What they printed between the last two answers.
        self.output = ""

    @property
    def is_running(self) -> bool:
        return bool(self._workers)

    def start(self) -> None:
        """Starts and greets the workers unless they are running, and does not wait for them."""
        if self._workers:
            return
        enter = self._stack.enter_context
        self.folder = Path(enter(tempfile.TemporaryDirectory(prefix="buildkit-ops-")))
        log = enter((self.folder / "output").open("ab"))
        self._log = enter((self.folder / "output").open("rb"))
        for rank in range(self.count):
            starting = process.started(
                self.command, cwd=self.cwd, env=self.env, stdin=subprocess.PIPE, stderr=log, lasting=True
            )
            self._workers.append(_Worker(enter(starting)))
            self._workers[rank].send(self.greeting(self.folder, rank))

    def post(self, question: Mapping[str, Any]) -> None:
        """Asks without waiting. The answer comes with the next that is waited for."""
        for worker in self._workers:
            worker.send(question)

    def handshake(self, timeout: float) -> list[Facts]:
        """Has the workers running. Returns their answers to the greeting, unless those were heard before."""
        self.start()
        if not self._workers[0].unanswered:
            return []
        answers = self._settle(self._listen(timeout))
        if any("error" in facts for facts in answers):
            self.close()
        return answers

    def ask(self, question: Mapping[str, Any], timeout: float, *, may_be_late: bool = False) -> list[Facts]:
        """Each worker's answer, on top of any that were still due. `timeout` is the longest silence.

        If the answer `may_be_late`, silence is no hang: the workers go on, and `done` is missing.
        """
        assert self._workers
        self.post(question)
        answers = self._listen(timeout)
        if may_be_late and any(facts.get("death", {}).get("status") == "hang" for facts in answers):
            return [{key: facts[key] for key in facts.keys() - {"death", "done"}} for facts in answers]
        return self._settle(answers)

    def close(self) -> None:
        self._stack.close()
        self._workers = []

    def _settle(self, answers: list[Facts]) -> list[Facts]:
        self.output = redact(self._log.read().decode(errors="replace"))
        if any("death" in facts or not facts.get("healthy", True) for facts in answers):
            self.close()
        return answers

    def _listen(self, timeout: float) -> list[Facts]:
        """Reads until all have answered, or one has died or gone silent."""
        answers: list[Facts] = [{"step": "start"} for _ in self._workers]
        with selectors.DefaultSelector() as waiting:
            for worker, facts in zip(self._workers, answers, strict=True):
                assert worker.child.stdout
                waiting.register(worker.child.stdout, selectors.EVENT_READ, (worker, facts))
            while waiting.get_map():
                _, late = next(iter(waiting.get_map().values())).data
                seconds = max(timeout, self.least_timeouts.get(late["step"], 0))
                ready = waiting.select(seconds)
                if not ready:
                    late["death"] = {"status": "hang", "detail": f"no answer in {seconds:g} s"}
                    return answers
                for key, _ in ready:
                    worker, facts = key.data
                    chunk = os.read(key.fd, 1 << 16)
                    if not chunk:
                        facts["death"] = {"status": "crash", "detail": _cause_of_death(worker.child.wait())}
                        return answers
                    worker.take(chunk, facts)
                    if not worker.unanswered:
                        waiting.unregister(key.fileobj)
        return answers


def _cause_of_death(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the process was killed by SIGKILL (out of memory?)"
    if -code in list(signal.Signals):
        return f"the process died of {signal.Signals(-code).name}"
    return f"the process exited with {code}"

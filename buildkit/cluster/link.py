"""The process that talks to Ray. It starts when it is first needed, and ends with the command."""

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import queue
import re
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Struct

from buildkit.accelerate.remote import SOCKET
from buildkit.base import process
from buildkit.base.errors import UsageError
from buildkit.base.events import Events
from buildkit.cluster.messages import Answer, Question, Tally
from buildkit.model.project import Project
from buildkit.project import interpreter

ALONE = "BUILDKIT_CLUSTER_RAY=off leaves the other nodes out."
# On top of what the nodes are given: for Ray to start, and for a cluster whose head has hung.
_SLACK_S = 60
_TALLY_S, _GOODBYE_S = 1, 2


class Unreachable(UsageError):
    pass


class Link:
    def __init__(self, project: Project, events: Events) -> None:
        self.address = project.config.cluster.ray
        self._project, self._events = project, events
        self._running = contextlib.ExitStack()
        self._child: subprocess.Popen[str] | None = None
        self._said: queue.Queue[Any] = queue.Queue()
        self._failure: Unreachable | None = None
        self._unread, self._has_answered = 0, False

    def start(self, *, for_compiles: bool = False, will_ask: bool = True) -> None:
        """Returns at once. `for_compiles` needs the work dir's lock."""
        if self._child:
            return

        project, enter = self._project, self._running.enter_context
        folder = Path(enter(tempfile.TemporaryDirectory(prefix="buildkit-link-")))
        self._errors = folder / "errors"
        command = interpreter.probe_command(project.python.executable, "../cluster/ray/link")
        with self._errors.open("w") as errors:
            starting = process.started(
                command,
                cwd=Path("/"),
                env=project.service_env,
                stdin=subprocess.PIPE,
                stderr=errors,
                lasting=True,
            )
            self._child = enter(starting)
        reader = threading.Thread(target=self._read, args=[self._child.stdout, self._said], daemon=True)
        reader.start()
        socket = project.work.path.parent / SOCKET
        if for_compiles:
            self._running.callback(socket.unlink, missing_ok=True)
        self._send(
            {
                "address": self.address,
                "socket": for_compiles and str(socket),
                "bundle": _write_bundle(folder / "bundle.tar"),
                "will_ask": will_ask,
            }
        )

    def close(self) -> None:
        if child := self._child:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                assert child.stdin
                child.stdin.close()
                child.wait(_GOODBYE_S if self._has_answered else 0)
        self._running.close()
        self._child, self._failure, self._said, self._unread = None, None, queue.Queue(), 0

    def ask(
        self,
        question: Question,
        *,
        seconds: float,
        nodes: Collection[str] | None = None,
        files: Mapping[str, Path] = {},
    ) -> dict[str, Answer]:
        """By the node's name; by default of all that are alive. A node's trouble is in its answer."""
        self.start()
        self._send(
            {
                "question": json.dumps(msgspec.to_builtins(question)),
                "names": None if nodes is None else list(nodes),
                "files": {name: str(path) for name, path in files.items()},
                "seconds": seconds,
            }
        )
        try:
            said = self._receive(seconds + _SLACK_S)
        except queue.Empty:
            self._failure = self._unreachable("it does not answer")
            raise self._failure from None
        for name in said["gone"]:
            self._events.warn(f"node {name} has left the cluster, so it is left out until it is back")
        answers = msgspec.convert(said["answers"], dict[str, Answer], str_keys=True)
        for name, answer in answers.items():
            for warning in answer.warnings:
                self._events.warn(f"node {name}: {warning}")
        return answers

    def tally(self) -> Tally | None:
        """None if Ray is not there yet, which is not worth a wait."""
        self._send("tally")
        try:
            return msgspec.convert(self._receive(_TALLY_S), Tally | None)
        except queue.Empty:
            return None

    def _send(self, value: object) -> None:
        assert self._child
        with contextlib.suppress(OSError):  # Its last words tell why.
            print(json.dumps(msgspec.to_builtins(value)), file=self._child.stdin, flush=True)

    def _receive(self, seconds: float) -> Any:
        """The answer to the latest question."""
        self._unread += 1
        while self._unread and not self._failure:
            said = self._said.get(timeout=seconds)
            self._unread, self._has_answered = self._unread - 1, True
            if said is EOFError:
                self._failure = self._unreachable(self._errors.read_text(errors="replace").strip()[-1000:])
            elif said and "error" in said:
                self._failure = self._unreachable(
                    said["error"], lacks_ray=said["kind"] == "ModuleNotFoundError"
                )
        if self._failure:
            raise self._failure
        return said

    def _unreachable(self, reason: str, *, lacks_ray: bool = False) -> Unreachable:
        python = self._project.python.executable
        fix = (
            f"Install the cluster's Ray for {python}."
            if lacks_ray
            else "Start it, or correct ray under [cluster]."
        )
        versions = re.findall(r"Ray: (\S+) Python: (\S+)", reason)
        if len(versions) == 2:
            (rays, pythons), ours = versions
            reason = (
                f"it runs Ray {rays} on Python {pythons}, and {python} has Ray {ours[0]} on Python {ours[1]}"
            )
            fix = f"Run `{python} -m pip install ray=={rays}`, or restart the cluster from that environment."
            fix = fix if rays != ours[0] else "Restart the cluster from that environment."
        message = (
            f"the Ray cluster at {self.address} cannot be reached: {reason or 'the link to it has ended'}"
        )
        return Unreachable("cluster", message, f"{fix} {ALONE}")

    @staticmethod
    def _read(stream: IO[str], said: "queue.Queue[Any]") -> None:
        with contextlib.suppress(ValueError):  # The stream was closed.
            for line in stream:
                if line.startswith(interpreter.ANSWER):
                    said.put(json.loads(line.removeprefix(interpreter.ANSWER)))
        said.put(EOFError)


# MERGED Packs what a node needs to run buildkit's node program, as it may have no buildkit.


_PACKAGES = ("buildkit", "msgspec", "xxhash", "pathspec", *(["tomli"] if sys.version_info < (3, 11) else []))


class Bundle(Struct, frozen=True):
    path: str
    # Two of the packages are compiled, so only a Python of this ABI can run it.
    abi: str
    python: str


def _write_bundle(path: Path) -> Bundle:
    """A tar file keeps the times that make the bytecode in it valid."""
    with tarfile.open(path, "w", dereference=True) as archive:
        for name in _PACKAGES:
            spec = importlib.util.find_spec(name)
            assert spec and spec.origin
            archive.add(folder := Path(spec.origin).parent, name)
            # Where mypyc has compiled a package, its code lies beside the folder.
            for compiled in folder.parent.glob("*__mypyc.*") if name == "tomli" else ():
                archive.add(compiled, compiled.name)
    return Bundle(str(path), importlib.machinery.EXTENSION_SUFFIXES[0], os.path.realpath(sys.executable))

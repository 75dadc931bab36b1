"""Probes that stay alive in the service's Python, and answer each JSON line with facts."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from buildkit import probes
from buildkit.base import process
from buildkit.base.secrets import redact

PROBES = Path(probes.__file__).parent / "ops"
_START = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "import runpy; runpy.run_path(sys.argv[2], run_name='__main__')"
)
# Importing a vendor's torch from a shared disk can take minutes.
_IMPORT_TIMEOUT_S = 300.0
# Otherwise glibc returns each large tensor to the kernel, and a CPU timing is mostly page faults.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


class WorkerSetup(NamedTuple):
    """How to get at the device. An empty `device` means the first accelerator, or else the CPU."""

    python: str
    env: Mapping[str, str] | None = None
    modules: Sequence[str] = ()
    device: str = ""
    timeout: float = 60.0


class Channel:
    def __init__(self, service: WorkerSetup, script: str, count: int = 1) -> None:
        self._service, self._script, self._count = service, script, count
        self._stack = contextlib.ExitStack()
        self._children: list[subprocess.Popen[str]] = []

    @property
    def is_open(self) -> bool:
        return bool(self._children)

    def start(self) -> None:
        """Returns at once, while the processes import torch."""
        enter = self._stack.enter_context
        self.folder = Path(enter(tempfile.TemporaryDirectory(prefix="buildkit-ops-")))
        log = enter(open(self.folder / "output", "ab"))  # noqa: SIM115
        self._log = enter(open(self.folder / "output", "rb"))  # noqa: SIM115
        # A probe imports those beside it, whatever PYTHONSAFEPATH says.
        command = [self._service.python, "-c", _START, str(PROBES), str(PROBES / self._script)]
        env = {**_KEEP_FREED_MEMORY, **(self._service.env or os.environ)}
        self._children = [
            enter(process.started(command, env=env, stdin=subprocess.PIPE, stderr=log, lasting=True))
            for _ in range(self._count)
        ]

    def close(self) -> None:
        self._stack.close()
        self._children = []

    def output(self) -> str:
        """What they have printed since it was last asked for."""
        return redact(self._log.read().decode(errors="replace"))

    def ask(self, requests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """One request for each process."""
        self.send(requests)
        return self.listen()

    def send(self, requests: Sequence[Mapping[str, Any]]) -> None:
        for child, request in zip(self._children, requests, strict=True):
            assert child.stdin
            with contextlib.suppress(BrokenPipeError):
                os.write(child.stdin.fileno(), json.dumps(request).encode() + b"\n")

    def listen(self) -> list[dict[str, Any]]:
        """Each rank's facts, until all are done or one has died or gone silent."""
        facts: list[dict[str, Any]] = [{"step": "start"} for _ in self._children]
        partial = [b""] * len(facts)
        with selectors.DefaultSelector() as waiting:
            for rank, child in enumerate(self._children):
                assert child.stdout
                waiting.register(child.stdout, selectors.EVENT_READ, rank)
            while waiting.get_map():
                late = next(iter(waiting.get_map().values())).data
                timeout = self._service.timeout
                if facts[late]["step"] in ("start", "import", "recipe", "profile"):
                    timeout = max(timeout, _IMPORT_TIMEOUT_S)
                ready = waiting.select(timeout)
                if not ready:
                    facts[late]["death"] = {"status": "hang", "detail": f"no answer in {timeout:g} s"}
                    return facts
                for key, _ in ready:
                    rank, chunk = key.data, os.read(key.fd, 1 << 16)
                    if not chunk:
                        facts[rank]["death"] = {
                            "status": "crash",
                            "detail": _end(self._children[rank].wait()),
                        }
                        return facts
                    *lines, partial[rank] = (partial[rank] + chunk).split(b"\n")
                    # A wrapper script or a sitecustomize may print before the probe takes over.
                    for line in filter(lambda line: line.startswith(b'{"'), lines):
                        facts[rank] |= json.loads(line)
                    if facts[rank].get("done"):
                        waiting.unregister(key.fileobj)
        return facts


def _end(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the process was killed by SIGKILL (out of memory?)"
    if -code in list(signal.Signals):
        return f"the process died of {signal.Signals(-code).name}"
    return f"the process exited with {code}"

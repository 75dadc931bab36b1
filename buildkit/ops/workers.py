"""The processes that run operators in the service's Python, replaced whenever one dies or hangs."""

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

import msgspec

from buildkit import probes
from buildkit.base import process
from buildkit.base.errors import UsageError
from buildkit.base.secrets import redact
from buildkit.ops.observations import Machine, Observation

PROBES = Path(probes.__file__).parent / "ops"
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


class Workers:
    """One process, or with a `backend`, the ranks of a process group. They start when first needed."""

    def __init__(self, service: WorkerSetup, ranks: int = 1, backend: str = "") -> None:
        self._service, self._ranks, self._backend = service, ranks, backend
        self._stack = contextlib.ExitStack()
        self._children: list[subprocess.Popen[str]] = []
        self._started = Observation()
        self._used = False
        self._can_profile = True

    def close(self) -> None:
        self._stack.close()
        self._children, self._used = [], False

    def machine(self) -> Machine:
        started = self._start()
        if started.machine is None:
            cause = started.error or (started.death.detail if started.death else "")
            raise UsageError(
                "no-device",
                f"{self._service.python} cannot use torch on {self._service.device or 'its device'}: {cause}"
                + (f"\n{started.output[-1500:].strip()}" if started.death else ""),
                "Name the service's interpreter with --python, the device with --device, "
                "and the vendor's torch module with --import.",
            )
        return started.machine

    def run(self, spec: Mapping[str, Any]) -> Observation:
        if self._start().machine is None:
            return self._started
        was_used, self._used = self._used, True
        seen = self._ask([{**spec, "profile": self._can_profile}] * self._ranks)
        if seen.death and seen.step == "profile":
            self._can_profile = False
            return self.run(spec)
        # An earlier operator may have done the damage: only a fresh process convicts this one.
        if was_used and not self._children and not (seen.death and seen.death.status == "hang"):
            return self.run(spec)
        return seen

    def _start(self) -> Observation:
        if self._children or self._started.error or self._started.death:
            return self._started
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="buildkit-ops-")))
        log = self._stack.enter_context(open(folder / "output", "ab"))  # noqa: SIM115
        self._log = self._stack.enter_context(open(folder / "output", "rb"))  # noqa: SIM115
        service = self._service
        command = [service.python, str(PROBES / "ops_worker.py")]
        env = {**_KEEP_FREED_MEMORY, **(service.env or os.environ)}
        self._children = [
            self._stack.enter_context(process.started(command, env=env, stdin=subprocess.PIPE, stderr=log))
            for _ in range(self._ranks)
        ]
        start = {"device": service.device, "modules": service.modules, "backend": self._backend}
        start |= {"store": str(folder / "store")}
        self._started = self._ask([{**start, "rank": r, "ranks": self._ranks} for r in range(self._ranks)])
        if self._started.error or self._started.death:
            self._started.machine = None
            self.close()
        return self._started

    def _ask(self, requests: Sequence[Mapping[str, Any]]) -> Observation:
        for child, request in zip(self._children, requests, strict=True):
            assert child.stdin
            with contextlib.suppress(BrokenPipeError):
                os.write(child.stdin.fileno(), json.dumps(request).encode() + b"\n")
        ranks = [msgspec.convert(facts, Observation) for facts in self._listen()]
        seen = min(ranks, key=_blame)
        seen.output = redact(self._log.read().decode(errors="replace"))
        # After an error in one rank, the ranks of a group may be out of step.
        failed = any(rank.error or _raised(rank) for rank in ranks) and self._backend
        if failed or any(rank.death or not rank.healthy for rank in ranks):
            self.close()
        return seen

    def _listen(self) -> list[dict[str, Any]]:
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


def _raised(rank: Observation) -> bool:
    return rank.contiguous is not None and rank.contiguous.status in ("error", "missing")


def _blame(rank: Observation) -> tuple[bool, bool, bool, bool, float]:
    """Least for the rank that speaks for the group: a crash or an error explains why another hangs."""
    crashed = rank.death is not None and rank.death.status == "crash"
    wrong = rank.contiguous is not None and not rank.right
    seconds = rank.contiguous.seconds if rank.contiguous else 0
    return not crashed, not (rank.error or _raised(rank)), not rank.death, not wrong, -(seconds or 0)


def _end(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the process was killed by SIGKILL (out of memory?)"
    if -code in list(signal.Signals):
        return f"the process died of {signal.Signals(-code).name}"
    return f"the process exited with {code}"

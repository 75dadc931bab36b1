"""Starts the service for a run, waits for it, and ends all that it started and nothing else."""

import contextlib
import ctypes
import http.client
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from buildkit.base import files, process
from buildkit.base.errors import Failure
from buildkit.base.secrets import redact
from buildkit.install.processes import Process, ProcessTable, listening
from buildkit.model.config import ServiceConfig
from buildkit.verify import evidence

_SET_CHILD_SUBREAPER = 36
# vLLM needs a few seconds to release the card and write its traces.
_GRACE_S, _KILL_WAIT_S = 15, 30
_TAIL_BYTES = 3000


class Server:
    def __init__(self, child: "subprocess.Popen[str]", log: Path, others: set[int]) -> None:
        self.child, self.log, self._others = child, log, others

    def processes(self) -> list[Process]:
        """All that descend from buildkit since the start: as a subreaper, it adopts those that detach."""
        table = ProcessTable()
        roots = (each for each in table if each.parent == os.getpid() and each.pid not in self._others)
        return [member for root in roots for member in table.tree(root)]

    def wait_until_ready(self, service: ServiceConfig) -> None:
        deadline = time.monotonic() + service.timeout
        while not _answers(service):
            code = self.child.poll()
            if code or (code == 0 and not self.processes()):
                raise self.failure(f"the service {process.describe_exit(code)} before it was ready")
            if time.monotonic() > deadline:
                message = (
                    f"{service.ready} on port {service.port} did not answer 200 in {service.timeout:g} s"
                )
                raise self.failure(message, "Correct port or ready under [service], or raise timeout. ")
            time.sleep(0.1)

    def require_own_port(self, service: ServiceConfig) -> None:
        """Another process may have taken the port since it was seen to be free."""
        sockets = listening(service.port)
        if not any(sockets & (each.open_files or set()) for each in self.processes()):
            raise self.failure(f"port {service.port} is served by a process that buildkit did not start")

    def failure(self, message: str, hint: str = "") -> Failure:
        with open(self.log, "rb") as stream:
            stream.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            tail = stream.read().decode(errors="replace").strip()
        return Failure("service", f"{message}:\n{tail}" if tail else message, f"{hint}Its log is {self.log}.")

    def stop(self) -> None:
        start, asked = time.monotonic(), set()
        while alive := self.processes():
            waited = time.monotonic() - start
            if waited > _GRACE_S + _KILL_WAIT_S:
                message = f"{alive[0]} does not end, even on SIGKILL"
                raise Failure("service", message, "It is stuck in a driver or on a disk: see `dmesg`.")
            for each in alive:
                if waited > _GRACE_S or each.pid not in asked:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(each.pid, signal.SIGKILL if waited > _GRACE_S else signal.SIGTERM)
                    asked.add(each.pid)
            time.sleep(0.05)


@contextlib.contextmanager
def serving(command: str, directory: Path, env: Mapping[str, str], log: Path) -> Iterator[Server]:
    others = {each.pid for each in ProcessTable() if each.parent == os.getpid()}
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with (
        open(log, "wb") as output,
        process.started(["sh", "-c", command], cwd=directory, env=env, stdout=output, stderr=output) as child,
    ):
        server = Server(child, log, others)
        try:
            yield server
        finally:
            server.stop()
            _mask_secrets(log)


def _mask_secrets(log: Path) -> None:
    """vLLM logs its arguments, and the log is kept on a disk that others may read."""
    with open(log, "rb") as stream, files.replacing(log) as masked:
        for block in evidence.blocks(stream):
            masked.write(os.fsencode(redact(os.fsdecode(block))))


def _answers(service: ServiceConfig) -> bool:
    connection = http.client.HTTPConnection("localhost", service.port, timeout=5)
    try:
        if not service.ready:
            connection.connect()
            return True
        connection.request("GET", "/" + service.ready.lstrip("/"))
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()

"""Generates code on another node of the cluster, when all cores here are busy.

The link to Ray, `cluster/ray/compile_pool.py`, listens on a socket for as long as a rebuild runs.
Whatever goes wrong over there, the commands are run here after all.
"""

import contextlib
import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from buildkit.shim.command import is_inside
from buildkit.shim.processes import POLL_SECONDS, JobResult
from buildkit.shim.task import Task
from buildkit.shim.toolchain import Job

# Beside the work dir.
SOCKET = "cluster.socket"
# All that a node's compiler is told of this environment.
VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES")
# The link gives up on a node much sooner. These are for a link that hangs.
GREETING_SECONDS, LONGEST_SECONDS = 2, 3600

# Only one thread at a time looks for a core. The others keep their order, and cost nothing.
_NEXT_IN_LINE = threading.Lock()


def cores(task: Task) -> int:
    """About how many cores the other nodes have."""
    with _link(task) as link:
        greeting = link.receive(time.monotonic() + GREETING_SECONDS) if link else None
        return int(greeting or 0)


def announce(task: Task) -> None:
    """Has the nodes compare their toolchains with this one while the source is parsed."""
    with _link(task) as link:
        if link:
            link.introduce(has_part=False)


def run(task: Task, stem: str, write_input: Callable[[], None], commands: list[Job]) -> JobResult:
    """Runs commands here or on a node, and gives the last result. All their files' names start with `stem`."""
    with contextlib.ExitStack() as held:
        with _NEXT_IN_LINE:
            link = held.enter_context(_link(task))
            if link:
                link.introduce(has_part=True)
                if held.enter_context(task.processes.core(unless=link.is_granted)):
                    link.close()
                    link = None
        write_input()
        if link:
            link.send([stem, commands])
            if (stderr := link.receive(time.monotonic() + LONGEST_SECONDS)) is not None:
                return JobResult(0, os.fsencode(stderr))
        for command in commands:
            if (done := task.processes.run(command)).code:
                break
        return done


class _Link:
    """Lines of JSON. The other end says its cores, grants one for a part, then gives the messages; or hangs up."""

    def __init__(self, task: Task, connection: socket.socket) -> None:
        self._task, self._connection, self._unread = task, connection, b""

    def send(self, *values: object) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(b"".join(json.dumps(value).encode() + b"\n" for value in values))

    def introduce(self, *, has_part: bool) -> None:
        task, variables = self._task, self._task.processes.environment
        tools = [path for path in task.toolchain.reads if not is_inside(path, task.command.work_dir)]
        self.send([tools, {name: variables[name] for name in VARIABLES if name in variables}], has_part)

    def is_granted(self) -> bool:
        while (said := self.receive(0)) is not None:
            if said is True:
                return True
        return False

    def receive(self, deadline: float) -> Any:
        """The next value, or None if none has come by then."""
        with contextlib.suppress(OSError):
            waiting = select.poll()
            waiting.register(self._connection, select.POLLIN)
            while b"\n" not in self._unread:
                is_late = time.monotonic() > deadline or self._task.processes.is_stopped
                if not waiting.poll(0 if is_late else POLL_SECONDS * 10_000):
                    if is_late:
                        return None
                elif more := self._connection.recv(1 << 16):
                    self._unread += more
                else:
                    return None
            line, _, self._unread = self._unread.partition(b"\n")
            return json.loads(line)
        return None

    def close(self) -> None:
        self._connection.close()


@contextlib.contextmanager
def _link(task: Task) -> Iterator[_Link | None]:
    with socket.socket(socket.AF_UNIX) as connection:
        yield _Link(task, connection) if not task.is_sample and _connects(task, connection) else None


def _connects(task: Task, connection: socket.socket) -> bool:
    # By way of the folder's descriptor, as a socket's path has only 108 bytes.
    folder = os.open(os.path.dirname(task.command.work_dir), os.O_PATH)
    try:
        connection.settimeout(GREETING_SECONDS)
        return not connection.connect_ex(f"/proc/self/fd/{folder}/{SOCKET}")
    finally:
        os.close(folder)

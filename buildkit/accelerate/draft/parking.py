"""Keeps one of nvcc's front ends alive between saves, *parked* after the libraries that a source opens with.

They cannot load a precompiled header, and spend most of their time on those. `parked.c` is the other end.
"""

import contextlib
import fcntl
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from buildkit.accelerate.draft import idle_work
from buildkit.accelerate.draft.preprocessing import Text
from buildkit.accelerate.nvcc import FrontEnd
from buildkit.base import digests, files, lock
from buildkit.shim.task import Task

# Each holds over half a gigabyte, and twice that where there is memory to spare.
_MOST_PARKED = 8


def run(task: Task, given: FrontEnd, text: Text) -> bytes:
    """Runs the front end on the text, and returns its messages. If no parked one succeeds, it is run plainly."""
    if text.header and task.settings.parking:
        own = os.path.dirname(given.reads[0])
        with contextlib.suppress(OSError), _parked(task, given, text) as folder:
            files.write(f"{folder}/rest.ii", text.rest)
            if _has_run(task, folder):
                for path in given.writes:
                    files.write(path, files.read(path.replace(own, folder)))
                return files.read(f"{folder}/opening's messages") + files.read(f"{folder}/messages")
    files.write(given.reads[0], text.opening(task.command.source) + text.rest)
    return given.step.run(task)


def prepare(task: Task, given: FrontEnd, text: Text) -> None:
    """Has the front end parked for a later `run`."""
    if text.header and task.settings.parking:
        with contextlib.suppress(OSError), _parked(task, given, text) as folder:
            _wait(task, folder, lambda: os.path.exists(f"{folder}/socket"))


@contextlib.contextmanager
def _parked(task: Task, given: FrontEnd, text: Text) -> Iterator[str]:
    """The folder of a front end that has been started on this opening, for nobody else to use in the block."""
    source, *others = given.reads
    words = [word.replace(os.path.dirname(source), "") for word in given.step.argv]
    given_too = [files.read_text(path) for path in others]
    key = digests.of_values(
        task.toolchain.digest(), text.opening_digest(), words, given_too, task.command.cwd
    )
    # Named as a compile's own folder is, which keys leave out.
    folder = f"{task.settings.parking}/nvcc-{key[:12]}"
    with task.processes.alone(f"parked-{key[:3]}"), task.processes.core():
        if not _is_alive(folder):
            _start(task, given, folder, text.opening(task.command.source))
        os.utime(folder)
        yield folder


def _start(task: Task, given: FrontEnd, folder: str, opening: bytes) -> None:
    parking, (source, *others) = Path(task.settings.parking), given.reads
    own, library = os.path.dirname(source), parking / "parked.so"
    with task.processes.alone("parking"):
        for old in sorted(parking.glob("nvcc-*"), key=os.path.getmtime)[: 1 - _MOST_PARKED]:
            files.remove_tree(old)
        if not library.exists():
            text = str(Path(__file__).with_name("parked.c"))
            task.processes.ask(["cc", "-shared", "-fPIC", text, "-ldl", "-o", str(library)])
    library.stat()  # Without a C compiler, nothing is parked.
    files.remove_tree(folder)
    files.write(source.replace(own, folder), opening + b'#include "%s/rest.ii"\n' % os.fsencode(folder))
    for path in others:
        files.write(path.replace(own, folder), files.read(path))
    variables = dict(each.split("=", 1) for each in given.step.variables) | {
        "LD_PRELOAD": str(library),
        "BUILDKIT_PARKED_IN": folder,
        "BUILDKIT_REST": f"{folder}/rest.ii",
        "BUILDKIT_OWNER": str(task.settings.owner),
        "BUILDKIT_COPIES": str(int(idle_work.has_room(task))),
    }
    with open(f"{folder}/alive", "w") as alive, open(f"{folder}/opening's messages", "w") as messages:
        fcntl.flock(alive, fcntl.LOCK_EX)
        subprocess.Popen(
            [word.replace(own, folder) for word in given.step.argv],
            env=task.processes.environment | variables | {"TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=messages,
            stderr=messages,
            pass_fds=[alive.fileno()],
            start_new_session=True,
        )


def _is_alive(folder: str) -> bool:
    """Whether a process still holds the lock that it was started with."""
    return lock.is_locked(f"{folder}/alive", exclusively=True)


def _wait(task: Task, folder: str, is_ready: Callable[[], bool]) -> bool:
    """Whether the front end got ready before it ended."""
    while not is_ready():
        if not _is_alive(folder):
            return False
        idle_work.pause(task)
    return True


def _has_run(task: Task, folder: str) -> bool:
    """Has the parked front end compile `rest.ii`, and returns whether that succeeded."""
    # A socket's own path may be too long.
    door = f"/proc/self/fd/{os.open(folder, os.O_PATH)}/socket"
    with socket.socket(socket.AF_UNIX) as line:
        return _wait(task, folder, lambda: not line.connect_ex(door)) and line.recv(1) == b"+"

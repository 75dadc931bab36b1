"""Work that a watch does for the next save, where the machine has room for it."""

import dataclasses
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable

from buildkit.base import priority
from buildkit.shim.processes import POLL_SECONDS, Processes, Stopped
from buildkit.shim.task import Task

# A machine with the cores and the memory for so many jobs has some to spare.
_JOBS_TO_SPARE = 8


def has_room(task: Task) -> bool:
    return task.settings.jobs >= _JOBS_TO_SPARE


def pause(task: Task) -> None:
    """Sleeps between two polls, and raises if the compile has been stopped."""
    if task.processes.is_stopped:
        raise Stopped
    time.sleep(POLL_SECONDS)


def outlasting_a_save(task: Task, work: Callable[[Task], None]) -> None:
    """Does work of idle time in a process that only the end of the watch stops, if there are cores to spare.

    Work that takes longer than the pause between two saves would otherwise never be done.
    """
    if not has_room(task):
        work(task)
    elif child := os.fork():
        while not os.waitpid(child, os.WNOHANG)[0]:
            pause(task)
    else:
        try:
            _work_apart(task, work)
        finally:
            os._exit(0)


def _work_apart(task: Task, work: Callable[[Task], None]) -> None:
    os.setsid()
    priority.extend_to_session()
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # Other threads' locks.
    folder = tempfile.mkdtemp(prefix="apart-", dir=task.settings.parking)
    threading.Thread(target=_end_with_the_watch, args=[task.settings.owner, folder]).start()
    work(dataclasses.replace(task, processes=Processes(task.processes.folder, task.settings.jobs, folder)))


def _end_with_the_watch(owner: int, folder: str) -> None:
    while os.path.exists(f"/proc/{owner}") and os.path.exists(folder):
        time.sleep(POLL_SECONDS)
    os.killpg(0, signal.SIGTERM)

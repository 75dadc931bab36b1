"""Precompiles headers once a rebuild has ended, for sources that were compiled without them.

This is the one process that outlives a command. It takes only idle time, writes only to the
accelerator's cache, and ends with the last header.
"""

import contextlib
import fcntl
import json
import os
import subprocess

from buildkit.base import digests, files, priority
from buildkit.compile import scratch, settings, toolchain
from buildkit.compile.cache import Cache
from buildkit.compile.command import Command
from buildkit.compile.methods.api import Task
from buildkit.compile.processes import Processes

OPTION = "--ahead"
JOBS_FOR_A_SOURCE = 4  # Its two passes then leave half of the budget alone.
_FOLDER, _WANTED = "ahead", "ahead/wanted"


def ask(folder: str, command: Command) -> None:
    """`folder` holds the shim."""
    with contextlib.suppress(OSError):
        files.write(f"{folder}/{_WANTED}/{digests.of_values(command.output)}.json", json.dumps(vars(command)))


def start(folder: str, environment: dict[str, str]) -> None:
    """Returns at once."""
    if _wanted(folder):
        quiet = subprocess.DEVNULL
        detached = ["/bin/sh", "-c", '"$@" &', "sh", f"{folder}/{settings.SHIM}", OPTION]
        subprocess.run(detached, cwd="/", env=environment, stdout=quiet, stderr=quiet, start_new_session=True)


def work(folder: str) -> None:
    if not _wanted(folder):
        return
    # Its own locks, so that no compile ever waits for a process that may get no time.
    own, chosen = f"{folder}/{_FOLDER}", settings.load(folder)
    with contextlib.suppress(OSError):
        os.nice(priority.LOWEST)
        os.setsid()
        priority.extend_to_session()
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with open(f"{own}/lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        running: dict[int, str] = {}
        while (waiting := [path for path in _wanted(folder) if path not in running.values()]) or running:
            if not waiting or len(running) >= max(1, chosen.jobs // JOBS_FOR_A_SOURCE):
                files.remove(running.pop(os.wait()[0]))
            elif (
                child := os.fork()
            ):  # A process remembers each file's digest, so every source gets a new one.
                running[child] = waiting[-1]
            else:
                try:
                    _precompile(own, chosen, waiting[-1])
                finally:  # Whatever went wrong, the source's next compile meets it too, and reports it.
                    os._exit(0)


def _precompile(own: str, chosen: settings.Settings, request: str) -> None:
    from buildkit.compile import accelerator

    with scratch.create(own, request) as temporary:
        command = Command(**json.loads(files.read(request)))
        os.chdir(command.cwd)
        processes, cache = Processes(own, chosen.jobs, temporary), Cache(chosen.cache_dir)
        tools = toolchain.inspect(command, processes, cache)
        started_ns = scratch.started_ns(temporary)
        accelerator.precompile(Task(chosen, command, tools, processes, cache, started_ns, is_ahead=True))


def _wanted(folder: str) -> list[str]:
    """The source that was compiled last comes last, since it is the likeliest to be edited next."""
    try:
        found = [entry for entry in os.scandir(f"{folder}/{_WANTED}") if entry.name.endswith(".json")]
        return [entry.path for entry in sorted(found, key=lambda entry: entry.stat().st_mtime_ns)]
    except OSError:
        return []

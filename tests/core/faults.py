"""Runs buildkit in a fork that has done the imports already, with a fault at its Nth change below a folder.

The crash tests run some 500 commands, and the imports are most of each one's time.
"""

import errno
import multiprocessing
import os
import signal
import subprocess
import sys
from typing import NamedTuple

from buildkit.cli import main

CHANGES = {f"os.{name}" for name in ("rename", "link", "remove", "mkdir", "rmdir", "chmod", "utime")}
CHANGES.add("shutil.rmtree")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *(f"buildkit.cli.commands.{name}" for name in ("rebuild", "restore", "status", "use")),
        *(
            "buildkit.cli.app",
            "buildkit.rebuild.pipeline",
            "buildkit.backends.cmake.backend",
            "buildkit.binary.kernels",
            "buildkit.binary.device",
            "git",
            "structlog",
            __name__,
        ),
    ]
)


class Fault(NamedTuple):
    kind: str  # kill, interrupt or full
    folder: str
    number: int


def run(workspace, *arguments, fault=None, code=0):
    """As `Workspace.run`."""
    logs = [workspace.root / name for name in ("stdout", "stderr")]
    child = FORKS.Process(target=_command, args=(arguments, workspace.checkout, workspace.env, logs, fault))
    child.start()
    child.join()
    stdout, stderr = (log.read_text() for log in logs)
    assert "Traceback" not in stderr, stderr
    assert code is None or child.exitcode == code, stdout + stderr
    return subprocess.CompletedProcess(arguments, child.exitcode, stdout, stderr)


def _command(arguments, cwd, env, logs, fault):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = ["buildkit", *arguments]
    if fault:
        _plant(*fault)
    main()


def _plant(kind, folder, remaining):
    def step():
        nonlocal remaining
        remaining -= 1
        if remaining == 0:
            print("fault injected", file=sys.stderr, flush=True)
            if kind == "full":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGINT)

    def audit(event, details):
        writes = event in CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        paths = [str(path) for path in details[:2]] if writes else []
        made_already = event == "os.mkdir" and os.path.isdir(paths[0])
        if any(path.startswith(folder) for path in paths) and not made_already:
            step()

    def fsync(descriptor):
        """A file is written and not yet renamed. Against a kill, the sync itself adds only time."""
        if os.path.isfile(path := os.readlink(f"/proc/self/fd/{descriptor}")) and path.startswith(folder):
            step()

    os.fsync = fsync
    sys.addaudithook(audit)

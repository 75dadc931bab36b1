"""Runs buildkit or its shim in a fork that has done the imports, if asked with a fault at its Nth write.

The tests run some 2,000 commands, and the imports are most of each one's time.
"""

import errno
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from buildkit.accelerate import launcher
from buildkit.cli import commands, main

CHANGES = {f"os.{name}" for name in ("rename", "link", "remove", "mkdir", "rmdir", "chmod", "utime")}
CHANGES.add("shutil.rmtree")
FORKS = multiprocessing.get_context("forkserver")
_COMMANDS = (path.stem for path in Path(commands.__file__).parent.glob("[a-z]*.py"))
_IMPORTED_LATE = ("cli.app", "rebuild.pipeline", "backends.cmake.backend", "verify.compare", "audit.report")
_IMPORTED_LATE += (
    "accelerate.methods",
    "accelerate.draft.methods",
)
FORKS.set_forkserver_preload(
    [
        *(f"{commands.__name__}.{name}" for name in _COMMANDS),
        *(f"buildkit.{name}" for name in _IMPORTED_LATE),
        *("ninja", "encodings.utf_8_sig", __name__),
    ]
)


class Fault(NamedTuple):
    kind: str  # kill, interrupt or full
    folder: str
    number: int


def run(arguments, cwd, env, fault=None):
    return _run(functools.partial(_buildkit, fault), arguments, cwd, env)


def run_shim(script, arguments, cwd, env):
    return _run(_shim, [str(script.parent), *map(str, arguments)], cwd, env)


def _run(program, arguments, cwd, env):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        child = FORKS.Process(
            target=_command, args=(program, arguments, cwd, env, [stdout.name, stderr.name])
        )
        child.start()
        child.join(900)
        assert child.exitcode is not None, "timed out"
        return subprocess.CompletedProcess(arguments, child.exitcode, stdout.read(), stderr.read())


def _command(program, arguments, cwd, env, logs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    program(arguments)


def _shim(arguments):
    sys.exit(launcher.main(arguments))


def _buildkit(fault, arguments):
    sys.argv = ["buildkit", *arguments]
    if fault:
        _plant(*fault)
    else:
        os.fsync = lambda descriptor: None  # No test cuts the power.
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

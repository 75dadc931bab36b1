"""Keeps the accelerator's objects in ccache's remote storage, of whatever kind that is.

ccache stores only what a compiler made. So each object is the result of a compile of one empty
source, by a script that copies it, under a compiler check that is the object's key.
"""

import functools
import os
import subprocess

from buildkit.base import files
from buildkit.compile import ccache, settings, version
from buildkit.compile.methods.api import Task

COMPILE = ["-MD", "-MF", "entry.d", "-c", "entry.c", "-o", "entry.o"]


def fetch(task: Task, key: str) -> bytes | None:
    return None if task.settings.recache else _call(task, key, None)


def share(task: Task, key: str, entry: bytes) -> None:
    _call(task, key, entry)


def _call(task: Task, key: str, entry: bytes | None) -> bytes | None:
    """After one error of the storage, the rest of this compile does without it."""
    log = task.temporary("team.stats")
    if task.is_sample or not _has_remote(task.settings.ccache) or ccache.remote_failed(log):
        return None
    folder = task.new_temporary()
    # With no header, ccache would give the result and its manifest one name.
    for name in ("entry.c", "entry.h"):
        files.write(f"{folder}/{name}", b"\n")
    variables = ccache.environment(f"{version.digest()}-{key}", log, recache=entry is not None)
    variables |= {"CCACHE_PREFIX": "", "CCACHE_REMOTE_ONLY": "1", "CCACHE_NOSTATS": "1"}
    if entry is not None:
        files.write(f"{folder}/given", entry)
    argv = [str(task.settings.ccache), os.path.join(task.processes.folder, settings.COPIER), *COMPILE]
    done = subprocess.run(argv, cwd=folder, env=variables, capture_output=True)
    return None if done.returncode else files.read(f"{folder}/entry.o")


@functools.cache
def _has_remote(program: str | None) -> bool:
    if not program:
        return False
    config = subprocess.run([program, "--show-config"], capture_output=True).stdout
    return any(b"_storage = " in line and line.partition(b" = ")[2] for line in config.splitlines())

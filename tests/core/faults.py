"""Runs buildkit with a fault at its Nth change to the file system below a folder: faults.py KIND FOLDER N ARGS..."""

import errno
import os
import signal
import sys

from buildkit.cli import main

_, kind, folder, number, *arguments = sys.argv
sys.argv[1:] = arguments
remaining = int(number)
CHANGES = (
    "os.rename",
    "os.link",
    "os.remove",
    "os.mkdir",
    "os.rmdir",
    "os.chmod",
    "os.utime",
    "shutil.rmtree",
)


def step():
    global remaining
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
main()

"""A folder for each running compile. Its lock dies with the shim, so leftovers are recognised."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator

from buildkit.base import files

RUNNING = "running"
LABEL = "object"
PUBLIC_LOG = "messages-"


@contextlib.contextmanager
def create(folder: str, object_path: str) -> Iterator[str]:
    parent = os.path.join(folder, RUNNING)
    os.makedirs(parent, exist_ok=True)
    path = os.path.join(parent, os.urandom(6).hex())
    with contextlib.ExitStack() as stack:
        # Locking the parent keeps others from sweeping a folder that is not locked yet.
        with _locked(parent, fcntl.LOCK_EX):
            for other in _folders(folder):
                if not _is_held(other):
                    shutil.rmtree(other, ignore_errors=True)
            os.mkdir(path)
            stack.enter_context(_locked(path, fcntl.LOCK_EX))
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        files.write(os.path.join(path, LABEL), os.fsencode(object_path))
        yield path


def started_ns(path: str) -> int:
    """When the compile began, by the coarse clock that stamps files."""
    return os.stat(os.path.join(path, LABEL)).st_mtime_ns


def in_use(folder: str) -> list[tuple[str, float]]:
    found = []
    for path in filter(_is_held, _folders(folder)):
        with contextlib.suppress(FileNotFoundError):
            found.append((os.fsdecode(files.read(os.path.join(path, LABEL))), started_ns(path) / 1e9))
    return found


def messages(folder: str) -> list[bytes]:
    """What the compilers of the users' own sources have said so far."""
    found = []
    for path in filter(_is_held, _folders(folder)):
        with contextlib.suppress(FileNotFoundError):
            logs = sorted(name for name in os.listdir(path) if name.startswith(PUBLIC_LOG))
            found += [files.read(os.path.join(path, name)) for name in logs]
    return found


def _folders(folder: str) -> list[str]:
    try:
        return [entry.path for entry in os.scandir(os.path.join(folder, RUNNING))]
    except FileNotFoundError:
        return []


@contextlib.contextmanager
def _locked(path: str, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _is_held(path: str) -> bool:
    try:
        with _locked(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)

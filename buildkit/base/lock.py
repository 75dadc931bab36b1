"""Locks that die with their holders, and so tell what is in use from what a killed process has left."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(
    path: Path, on_wait: Callable[[], None], *, shared: bool = False, optional: bool = False
) -> Iterator[int]:
    """Holds the lock and yields its descriptor; `on_wait` is called first if someone else has it.

    Some network disks have no locks. An `optional` one is then done without.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, mode)
            except OSError as error:
                if not (optional and error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)):
                    raise OSError(error.errno, f"cannot be locked: {error.strerror}", str(path)) from None
            # The last holder may have removed the file, and a lock on that one excludes nobody.
            if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
                yield descriptor
                return
        finally:
            os.close(descriptor)


def is_locked(path: Path | str, *, exclusively: bool = False) -> bool:
    """Whether someone holds a lock on a file or a folder. With `exclusively`, a shared one does not count."""
    try:
        os.close(_open_locked(path, (fcntl.LOCK_SH if exclusively else fcntl.LOCK_EX) | fcntl.LOCK_NB))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def new_folder(parent: str, remove: Callable[[str], None]) -> tuple[str, int]:
    """Makes a folder, and returns it with the descriptor that locks it. `remove` gets each unlocked one beside it."""
    os.makedirs(parent, exist_ok=True)
    guard = _open_locked(parent, fcntl.LOCK_EX)  # So that nobody removes a folder that is not locked yet.
    try:
        for other in os.scandir(parent):
            if not is_locked(other.path, exclusively=True):
                remove(other.path)
        path = os.path.join(parent, os.urandom(4).hex())
        os.mkdir(path, 0o700)
        return path, _open_locked(path, fcntl.LOCK_EX)
    finally:
        os.close(guard)


def _open_locked(path: Path | str, mode: int) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor

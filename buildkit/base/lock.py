"""A lock that dies with its holder."""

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


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

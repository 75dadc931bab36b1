"""The folder for one command's temporary files. If the command is killed, the next one removes it.

It is locked for as long as its process lives, which is how a leftover is told from one in use.
"""

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from buildkit.base import files, lock

_FOLDER = "temporary"
# Links to the command's temporary folders in other places.
_ELSEWHERE = "elsewhere-"
_is_wanted = False


def enable() -> None:
    """Lets `keep_in` take effect, in a process that is one command."""
    global _is_wanted
    _is_wanted = True


def keep_in(root: Path) -> None:
    """Makes `tempfile` write below this work root from now on, and removes leftovers there."""
    global _is_wanted
    if not _is_wanted:
        return
    _is_wanted = False
    own, _ = lock.new_folder(str(root / _FOLDER), _remove)
    tempfile.tempdir, pid = own, os.getpid()
    atexit.register(lambda: _remove(own) if os.getpid() == pid else None)


@contextlib.contextmanager
def beside(path: Path) -> Iterator[Path]:
    """Gives a temporary path beside `path`. Its file becomes `path` when the block ends well."""
    name = os.urandom(6).hex()
    folder = path.absolute().with_name(f".{name}{files.TEMPORARY_SUFFIX}")
    link = Path(tempfile.gettempdir(), _ELSEWHERE + name)
    link.symlink_to(folder)
    try:
        folder.mkdir(parents=True)
        yield folder / path.name
        os.replace(folder / path.name, path)
    finally:
        files.remove_tree(folder)
        link.unlink()


def _remove(folder: str) -> None:
    with contextlib.suppress(OSError):
        for link in Path(folder).glob(f"{_ELSEWHERE}*"):
            shutil.rmtree(os.readlink(link), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)

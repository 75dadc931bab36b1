"""Writing files so that a reader, or the run after a crash, sees all of one or none of it."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".buildkit-tmp"
# As far as the umask allows.
ANYONE = 0o666


@contextlib.contextmanager
def replacing(
    path: Path, *, durable: bool = False, executable: bool = False, mode: int = ANYONE
) -> Iterator[BinaryIO]:
    """A stream that becomes `path` when the block ends well. `durable` also survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")
    try:
        mode |= 0o111 * executable
        with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        temporary.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    if durable:
        sync_folder(path.parent)


def readers_of(paths: Iterable[Path]) -> int:
    """The mode for a copy of what these hold, which gives nobody more than they do."""
    mode = ANYONE
    for path in paths:
        with contextlib.suppress(OSError):
            readers = path.stat().st_mode & 0o044
            mode &= 0o600 | readers | readers >> 1
    return mode


def write(
    path: Path | str,
    content: bytes | str,
    *,
    durable: bool = False,
    executable: bool = False,
    mode: int = ANYONE,
) -> None:
    with replacing(Path(path), durable=durable, executable=executable, mode=mode) as stream:
        stream.write(os.fsencode(content))


def write_if_changed(path: Path, content: bytes | str) -> bool:
    """Writes a file unless it is equal already, so that its mtime triggers nothing."""
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == os.fsencode(content):
            return False
    write(path, content)
    return True


def clone(source: Path, target: Path) -> None:
    """Makes a durable copy with the source's mode, times and owner. A link is copied as a link."""
    import shutil

    shutil.copy2(source, target, follow_symlinks=False)
    status = source.lstat()
    with contextlib.suppress(PermissionError):
        os.lchown(target, status.st_uid, status.st_gid)
    if not target.is_symlink():
        with open(target, "rb") as stream:
            os.fsync(stream.fileno())


def read(path: Path | str) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        return stream.readall()


def read_text(path: Path | str) -> str:
    """Reads a tool's output or a source file, which need not be valid UTF-8."""
    return Path(path).read_text("utf-8", errors="replace")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network disks cannot sync a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)


def remove(path: Path | str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_tree(path: Path | str) -> None:
    """Removes whatever is there, if anything: a file, a link or a whole folder."""
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        return
    except IsADirectoryError:
        import shutil

        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path)


def below(folder: Path | str) -> Iterator[str]:
    """Every file, link and folder, parents first."""
    for top, folders, names in os.walk(folder):
        yield from (f"{top}/{name}" for name in (*folders, *names))


def remove_empty_parents(path: Path, *, below: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in path.parents:
            if folder == below:
                return
            folder.rmdir()


def relative_to(path: str, folder: Path | str) -> str | None:
    """`path` below `folder`, or None. Plain strings, as this runs for thousands of headers."""
    prefix = f"{folder}/"
    return path[len(prefix) :] if path.startswith(prefix) else None

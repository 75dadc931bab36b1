"""What the shim tells the backend: a receipt beside each object, and the compiles in progress."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from buildkit.base import cachefile, files, lock

RUNNING = "running"
LABEL = "object"
PUBLIC_LOG = "messages-"

_RECEIPT, _UNSETTLED = ".receipt", ".unsettled"

# A "draft" took a shortcut, so it may differ from what the compiler makes of the source. No build uses one.
MethodName = Literal["plain", "exact", "kernels", "draft"]


class Part(NamedTuple):
    """The kernel instances of a draft's object that lacks some, by their symbols."""

    compiled: list[str]
    left_out: list[str]
    # Without the host's code, the object is a bare fat binary.
    has_host: bool
    # If the host's code is an earlier draft's: by how much its line numbers differ from the source's.
    line_lags: Sequence[int] = ()


@dataclass(frozen=True)
class Receipt:
    """What went into an object, which is stale once a digest in `reads` differs or a path in `absent` exists."""

    source: str
    object_digest: str
    outcome: Literal["compiled", "cached"]
    method: MethodName
    reads: dict[str, str]
    absent: list[str]
    seconds: float
    peak_bytes: int
    remote_error: bool
    notes: list[str]
    # Why `reads` may lack a file. If so, the object is stale in every later run.
    incomplete: str = ""
    part: Part | None = None


def save(object_path: str, receipt: Receipt) -> None:
    cachefile.save(object_path + _RECEIPT, vars(receipt) | {"part": receipt.part and tuple(receipt.part)})


def load(object_path: Path) -> Receipt | None:
    """The object's receipt, or None if it is missing, damaged or another version's."""
    fields = cachefile.load(f"{object_path}{_RECEIPT}")
    return Receipt(**fields | {"part": fields.get("part") and Part(*fields["part"])}) if fields else None


def clear(object_path: str) -> None:
    files.remove(object_path + _RECEIPT)
    files.remove(object_path + _UNSETTLED)


def note_unsettled(object_path: str) -> None:
    """Notes that the compile failed only because a file was saved meanwhile, so it is worth another try."""
    files.write(object_path + _UNSETTLED, b"")


def was_unsettled(object_path: Path) -> bool:
    return os.path.exists(f"{object_path}{_UNSETTLED}")


@contextlib.contextmanager
def scratch_folder(folder: str, object_path: str) -> Iterator[str]:
    """A folder for a running compile. Its lock dies with the shim, so leftovers are recognised."""
    remove = functools.partial(shutil.rmtree, ignore_errors=True)
    path, descriptor = lock.new_folder(os.path.join(folder, RUNNING), remove)
    try:
        files.write(os.path.join(path, LABEL), os.fsencode(object_path))
        yield path
    finally:
        remove(path)
        os.close(descriptor)


def started_ns(path: str) -> int:
    """When the compile began, by the coarse clock that stamps files."""
    return os.stat(os.path.join(path, LABEL)).st_mtime_ns


def running(folder: Path) -> list[tuple[str, float]]:
    """The object and the start (as `time.time()` counts) of each compile, oldest first."""
    found = []
    for path in _folders_in_use(folder):
        with contextlib.suppress(FileNotFoundError):
            found.append((os.fsdecode(files.read(os.path.join(path, LABEL))), started_ns(path) / 1e9))
    return sorted(found, key=lambda compile: compile[1])


def messages(folder: str) -> list[bytes]:
    """What the compilers of the users' own sources have said so far."""
    found = []
    for path in _folders_in_use(folder):
        with contextlib.suppress(FileNotFoundError):
            logs = sorted(name for name in os.listdir(path) if name.startswith(PUBLIC_LOG))
            found += [files.read(os.path.join(path, name)) for name in logs]
    return found


def _folders_in_use(folder: Path | str) -> list[str]:
    try:
        paths = [entry.path for entry in os.scandir(os.path.join(folder, RUNNING))]
    except FileNotFoundError:
        return []
    return [path for path in paths if lock.is_locked(path, exclusively=True)]

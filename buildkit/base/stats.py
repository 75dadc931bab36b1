"""Stat signatures: the cheap sign that a file has not changed, on local and on network disks."""

import contextlib
import functools
import itertools
import operator
import os
import struct
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, NewType, TypeVar

from buildkit.base import mounts

# Mode, size, mtime, ctime and inode. ctime and inode catch an edit that keeps size and mtime.
# Packed, as a tuple takes three times the memory, and a checkout has tens of thousands.
Signature = NewType("Signature", bytes)
_LAYOUT = struct.Struct("<IQQQQ")
_FIELDS = operator.attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
_64_BITS = (1 << 64) - 1
Batch = tuple[str, list[str], list[Signature | None]]
MISSING = (FileNotFoundError, NotADirectoryError)

# A network disk is slow per request, not in total: keep many in flight.
_REMOTE_THREADS = 32
_BATCH = 64
_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = -100, 0x2000, 0x7FF

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stat(NamedTuple):
    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def unpack(signature: Signature) -> Stat:
    return Stat._make(_LAYOUT.unpack(signature))


def mode(signature: Signature) -> int:
    return _LAYOUT.unpack(signature)[0]  # type: ignore[no-any-return]


def ctime_ns(signature: Signature) -> int:
    return _LAYOUT.unpack(signature)[3]  # type: ignore[no-any-return]


def _pack(mode: int, size: int, mtime_ns: int, ctime_ns: int, inode: int) -> Signature:
    # A file can be dated before 1970, or centuries ahead.
    return Signature(_LAYOUT.pack(mode, size, mtime_ns & _64_BITS, ctime_ns & _64_BITS, inode))


@functools.cache
def boot() -> str:
    """An id that changes on a restart. After a power cut, a file may keep its stat and lose its content."""
    with open("/proc/sys/kernel/random/boot_id") as stream:
        return stream.read()


def each(function: Callable[[Item], Result], items: Iterable[Item], *, remote: bool) -> list[Result]:
    """`map`, side by side if the disk is remote."""
    if not remote:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_REMOTE_THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def signature(path: str, folder: int | None = None, *, remote: bool = False) -> Signature | None:
    """The signature of what `path` leads to, if anything. `folder` is a descriptor that it is relative to."""
    if remote and (fresh := _ask_server(path, folder)):
        return fresh
    try:
        stat = os.stat(path, dir_fd=folder)
    except (*MISSING, PermissionError):
        return None
    return _pack(stat.st_mode, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def signatures(folder: str, names: Collection[str]) -> list[Signature | None]:
    """The signatures of several entries of one folder, whose path is then looked up only once."""
    remote = f"{folder}/".startswith(mounts.remote_points())
    try:
        descriptor = os.open(folder or "/", os.O_PATH | os.O_DIRECTORY)
    except (*MISSING, PermissionError):
        return [None for _ in names]
    try:
        if not remote:
            # An idle rebuild is mostly this loop. It has no call to spare for a missing file or an odd date.
            with contextlib.suppress(OSError, struct.error):
                found = map(functools.partial(os.stat, dir_fd=descriptor), names)
                return list(itertools.starmap(_LAYOUT.pack, map(_FIELDS, found)))  # type: ignore[arg-type]
        return [signature(name, descriptor, remote=remote) for name in names]
    finally:
        os.close(descriptor)


def batched(seen: Mapping[str, Signature | None]) -> list[Batch]:
    """Groups absolute paths by folder, in pieces, so that a huge folder is not left to one thread."""
    folders: dict[str, tuple[list[str], list[Signature | None]]] = {}
    for path, expected in seen.items():
        folder, name = os.path.split(path)
        names, found = folders.setdefault(folder, ([], []))
        names.append(name or ".")
        found.append(expected)
    return [
        (folder, names[start : start + _BATCH], found[start : start + _BATCH])
        for folder, (names, found) in folders.items()
        for start in range(0, len(names), _BATCH)
    ]


def differing(batches: list[Batch]) -> dict[str, Signature | None]:
    """The paths whose signatures are no longer those in the batches, with their new ones."""

    def check(batch: Batch) -> dict[str, Signature | None]:
        folder, names, expected = batch
        if (found := signatures(folder, names)) == expected:
            return {}
        compared = zip(names, found, expected, strict=True)
        return {os.path.join(folder, name): now for name, now, then in compared if now != then}

    remote = mounts.remote_points()
    near = [batch for batch in batches if not f"{batch[0]}/".startswith(remote)]
    far = [batch for batch in batches if f"{batch[0]}/".startswith(remote)]
    results = [*map(check, near), *each(check, far, remote=bool(far))]
    return {path: now for result in results for path, now in result.items()}


def _ask_server(path: str, folder: int | None) -> Signature | None:
    """statx past the client's attribute cache, which hides what other hosts wrote."""
    import ctypes

    statx, reply = _statx(), ctypes.create_string_buffer(256)
    base = _AT_FDCWD if folder is None else folder
    if not statx or statx(base, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, reply):
        return None
    mode, inode, size, ctime, ctime_ns, mtime, mtime_ns = struct.unpack_from("28xH2xQQ48xqI4xqI", reply)
    return _pack(mode, size, mtime * 10**9 + mtime_ns, ctime * 10**9 + ctime_ns, inode)


@functools.cache
def _statx() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), "statx", None)

"""Content digests of files and folders, remembered for as long as their stat can be trusted."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import xxhash

from buildkit.base import cachefile, mounts, stats
from buildkit.base.stats import Signature

ABSENT = "absent"
_CHUNK = 1 << 20
# Timestamps are only as fine as the kernel's tick, or two seconds on some disks.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
_MOST_ENTRIES = 400_000
_BOOT = 0


def of_bytes(content: bytes | str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(content))


def of_names(names: Iterable[str]) -> str:
    return of_bytes("\0".join(sorted(names)))


def of_file(path: Path | str) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def copy(source: IO[bytes], target: IO[bytes]) -> str:
    """Copies a stream, and gives the digest of what was really copied."""
    digest = xxhash.xxh3_128()
    while chunk := source.read(_CHUNK):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


def sha256(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _index_key(path: str) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(path))


class Digests:
    """Trusts stat only as git does: a file hashed within a tick of its last change is hashed again.

    `seen` holds the signature of everything that a decision rested on, so that the next run can
    tell by stat alone that it would decide the same. `unsettled` says that it cannot.
    """

    def __init__(self, index: Path) -> None:
        self._index: Path | None = index
        saved = cachefile.load(index)
        self.was_damaged = saved is None and index.exists()
        # By a hash of the path: the signature, and then the digest.
        self._known: dict[int, bytes] = saved or {}
        if self._known.get(_BOOT) != (boot := stats.boot().encode()):
            self._known = {_BOOT: boot}
        self._dirty = self.was_damaged
        self._skews: dict[str, int] = {}
        self.seen: dict[str, Signature | None] = {}
        self.unsettled: set[str] = set()

    def use_clock(self, folder: Path, now_ns: int) -> None:
        """Files below `folder` are stamped by a server whose clock reads `now_ns`."""
        self._skews[str(folder)] = now_ns - time.time_ns()

    def note(self, path: Path | str) -> Signature | None:
        """Stats a path, and remembers that the outcome of this run depends on it."""
        name = str(path)
        signature = stats.signature(name, remote=name.startswith(mounts.remote_points()))
        self.depend(name, signature)
        return signature

    def depend(self, path: str, signature: Signature | None) -> None:
        """A path that looked different earlier in this run is as doubtful as one that just changed."""
        if self.seen.setdefault(path, signature) != signature or (
            signature and not self.is_settled(path, signature)
        ):
            self.doubt(path)

    def doubt(self, path: str) -> None:
        self.unsettled.add(path)

    def is_settled(self, path: str, signature: Signature) -> bool:
        """Whether any later change must give the file another signature."""
        ctime = stats.unpack(signature).ctime_ns
        now = time.time_ns()
        for folder, skew in self._skews.items():
            if path.startswith(folder):
                now += skew
                break
        return ctime < now - (_TICK_NS if ctime % 10**9 else _COARSE_TICK_NS)

    def file(self, path: Path | str) -> str:
        """The digest of a regular file, or ABSENT."""
        signature = self.note(path)
        if signature is None or not stat.S_ISREG(stats.unpack(signature).mode):
            return ABSENT
        return self.known_as(str(path), signature)

    def folder(self, path: str) -> str:
        """The digest of the names in a folder, or ABSENT."""
        signature = self.note(path)
        if signature is None or not stat.S_ISDIR(stats.unpack(signature).mode):
            return ABSENT
        return self.known_as(path, signature)

    def remembered(self, path: str, signature: Signature) -> str | None:
        known = self._known.get(_index_key(path), b"")
        return known[len(signature) :].decode() if known.startswith(signature) else None

    def known_as(self, path: str, signature: Signature) -> str:
        """The digest of a path that the caller has just stat'ed."""
        if digest := self.remembered(path, signature):
            return digest
        settled = self.is_settled(path, signature)
        try:
            if stat.S_ISDIR(stats.unpack(signature).mode):
                digest = of_names(name for name in os.listdir(path) if name != "__pycache__")
            else:
                digest = of_file(path)
        except stats.MISSING:
            return ABSENT
        if settled:
            self._known[_index_key(path)] = signature + digest.encode()
            self._dirty = True
        return digest

    def close(self) -> None:
        """Saves the index and frees its memory. Whatever is asked after this is hashed again."""
        self.save()
        self._known, self.seen, self._index = {}, {}, None

    def save(self) -> None:
        if self._dirty and self._index:
            cachefile.save(self._index, self._known if len(self._known) < _MOST_ENTRIES else {})
            self._dirty = False

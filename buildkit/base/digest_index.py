"""The digests of files and folders, remembered for as long as their stat can be trusted."""

import os
import stat
import time
from pathlib import Path

import xxhash

from buildkit.base import cachefile, digests, mounts, stats
from buildkit.base.digests import ABSENT
from buildkit.base.stats import Signature

# Timestamps are only as fine as the kernel's tick, or two seconds on some disks.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
_MOST_ENTRIES = 400_000
# The key under which the index holds the boot that it is valid for.
_BOOT = 0
_UNSEEN = object()


class Seen:
    """The stat of all that a run's decisions rested on. If none changes, the next run decides the same."""

    def __init__(self) -> None:
        self.signatures: dict[str, Signature | None] = {}
        # The paths that could change and keep their signature, or that changed during the run.
        self.unsettled: set[str] = set()
        self._skews: dict[str, int] = {}

    def note(self, path: Path | str) -> Signature | None:
        """Stats a path, and remembers that the outcome of this run depends on it."""
        name = str(path)
        signature = stats.signature(name, remote=name.startswith(mounts.remote_points()))
        # Most paths are asked about several times.
        if (earlier := self.signatures.get(name, _UNSEEN)) != signature:
            self.signatures.setdefault(name, signature)
            if earlier is not _UNSEEN or (signature and not self.is_settled(name, signature)):
                self.unsettled.add(name)
        return signature

    def is_settled(self, path: str, signature: Signature) -> bool:
        """Whether any later change must give the file another signature."""
        ctime = stats.ctime_ns(signature)
        now = time.time_ns()
        if self._skews:
            now += next((skew for folder, skew in self._skews.items() if path.startswith(folder)), 0)
        return ctime < now - (_TICK_NS if ctime % 10**9 else _COARSE_TICK_NS)

    def use_clock(self, folder: Path, now_ns: int) -> None:
        """Notes that files below `folder` are stamped by a server whose clock reads `now_ns`."""
        self._skews[str(folder)] = now_ns - time.time_ns()
        noted = self.signatures.items()
        self.unsettled.update(path for path, found in noted if found and not self.is_settled(path, found))


class Digests:
    """The index of digests. As in git, a file hashed within a tick of its last change is hashed again."""

    def __init__(self, index: Path, known: dict[int, bytes], *, was_damaged: bool) -> None:
        self._index: Path | None = index
        # By a hash of the path: a signature, and then the digest.
        self._known = known
        self._dirty = self.was_damaged = was_damaged
        self.seen = Seen()

    @classmethod
    def load(cls, index: Path) -> "Digests":
        saved, boot = cachefile.load(index), stats.boot().encode()
        known = saved if saved and saved.get(_BOOT) == boot else {_BOOT: boot}
        return cls(index, known, was_damaged=saved is None and index.exists())

    def file(self, path: Path | str) -> str:
        """The digest of a regular file, or ABSENT."""
        signature = self.seen.note(path)
        if signature is None or not stat.S_ISREG(stats.mode(signature)):
            return ABSENT
        return self.known_as(str(path), signature)

    def folder(self, path: str) -> str:
        """The digest of the names in a folder, or ABSENT."""
        signature = self.seen.note(path)
        if signature is None or not stat.S_ISDIR(stats.mode(signature)):
            return ABSENT
        return self.known_as(path, signature)

    def remembered(self, path: str, signature: Signature) -> str | None:
        known = self._known.get(_index_key(path), b"")
        return known[len(signature) :].decode() if known.startswith(signature) else None

    def known_as(self, path: str, signature: Signature) -> str:
        """The digest of a path that the caller has just stat'ed."""
        if digest := self.remembered(path, signature):
            return digest
        settled = self.seen.is_settled(path, signature)
        try:
            if stat.S_ISDIR(stats.mode(signature)):
                digest = digests.of_names(name for name in os.listdir(path) if name != "__pycache__")
            else:
                digest = digests.of_file(path)
        except stats.MISSING:
            return ABSENT
        if settled:
            self._known[_index_key(path)] = signature + digest.encode()
            self._dirty = True
        return digest

    def close(self) -> None:
        """Saves the index and frees its memory. Whatever is asked after this is hashed again."""
        self.save()
        self._known, self.seen.signatures, self._index = {}, {}, None

    def save(self) -> None:
        if self._dirty and self._index:
            cachefile.save(self._index, self._known if len(self._known) < _MOST_ENTRIES else {})
            self._dirty = False


def _index_key(path: str) -> int:
    return xxhash.xxh3_64_intdigest(path.encode("utf-8", "surrogateescape"))

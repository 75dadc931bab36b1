"""The digests of files and folders, remembered for as long as their stat can be trusted."""

import os
import stat
from pathlib import Path

import xxhash

from buildkit.base import cachefile, digests, stats
from buildkit.base.digests import ABSENT
from buildkit.base.seen import Seen
from buildkit.base.stats import Signature

_MOST_ENTRIES = 400_000
_BOOT = 0


class Digests:
    """Trusts stat only as git does: a file hashed within a tick of its last change is hashed again."""

    def __init__(self, index: Path, known: dict[int, bytes], *, was_damaged: bool) -> None:
        """`known` holds, by a hash of the path, a signature and then the digest."""
        self._index: Path | None = index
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

"""The accelerator's store: files named by key, written by rename, dropped least recently used first."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from buildkit.base import cachefile, digests, files, stats
from buildkit.shim import version

Value = TypeVar("Value")

KINDS = ("facts", "headers", "objects", "passes")
LIMIT_BYTES = 10 << 30
ABANDONED_SECONDS = 3600
TIDY_SECONDS = 600
SETTLED_NS = 2_000_000_000


class Cache:
    """A folder of entries. Any may vanish or be damaged at any time, and a failed write only costs speed."""

    def __init__(self, folder: str, since_ns: int = 0) -> None:
        self.folder = folder
        self._since_ns = since_ns  # Older entries count as missing.

    def path(self, kind: str, key: str) -> str:
        return os.path.join(self.folder, kind, f"{version.accelerator_digest()}-{key}")

    def get(self, kind: str, key: str) -> bytes | None:
        path = self.path(kind, key)
        try:
            if self._since_ns and os.stat(path).st_mtime_ns < self._since_ns:
                return None
            content = cachefile.read(path)
        except OSError:
            return None
        touch(path)
        return content

    def put(self, kind: str, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            cachefile.write(self.path(kind, key), content)

    def fact(self, key: str) -> Any:
        content = self.get("facts", key)
        return None if content is None else json.loads(content)

    def set_fact(self, key: str, value: object) -> None:
        self.put("facts", key, json.dumps(value).encode())

    def remember(self, key: str, learn: Callable[[], Value]) -> Value:
        value: Value | None = self.fact(key)
        if value is None:
            value = learn()
            self.set_fact(key, value)
        return value

    def digest(self, path: str) -> str:
        """A large file's digest, which is kept while its signature holds, but not across a power cut."""
        signature = stats.signature(path)
        # A second write could still get the same ctime.
        if not signature or stats.unpack(signature).ctime_ns > time.time_ns() - SETTLED_NS:
            return digests.of_file(path)
        key = digests.of_values("digest", path, signature.hex(), stats.boot())
        return self.remember(key, lambda: digests.of_file(path))

    def tidy(self) -> None:
        """Trims now and then, since listing a full cache takes a while."""
        period = int(time.time() // TIDY_SECONDS)
        self.remember(digests.of_values("trimmed", period), lambda: trim(self.folder, LIMIT_BYTES))


def touch(path: str) -> None:
    """Marks an entry as used, and with it the one whose name adds a suffix to its own."""
    with contextlib.suppress(OSError):
        os.utime(path)


def trim(cache_dir: Path | str, limit_bytes: int, *, dry_run: bool = False) -> int:
    """Deletes entries until the rest fit in `limit_bytes`, and returns the bytes freed."""
    found = {}
    for kind in KINDS:
        with contextlib.suppress(FileNotFoundError), os.scandir(os.path.join(cache_dir, kind)) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):
                    found[entry.path] = entry.stat()
    entries = [
        (max(status.st_mtime, found.get(os.path.splitext(path)[0], status).st_mtime), status.st_size, path)
        for path, status in found.items()
    ]
    excess = sum(size for _, size, _ in entries) - limit_bytes
    freed = 0
    for used, size, path in sorted(entries):
        is_abandoned = path.endswith(files.TEMPORARY_SUFFIX) and used < time.time() - ABANDONED_SECONDS
        if freed < excess or is_abandoned:
            with contextlib.suppress(OSError):
                if not dry_run:
                    os.unlink(path)
                freed += size
    return freed

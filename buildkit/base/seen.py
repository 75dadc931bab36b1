"""The stat of everything that a run's decisions rested on. If none has changed, the next run would decide the same."""

import time
from pathlib import Path

from buildkit.base import mounts, stats
from buildkit.base.stats import Signature

# Timestamps are only as fine as the kernel's tick, or two seconds on some disks.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
_UNSEEN = object()


class Seen:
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
        for folder, skew in self._skews.items():
            if path.startswith(folder):
                now += skew
                break
        return ctime < now - (_TICK_NS if ctime % 10**9 else _COARSE_TICK_NS)

    def use_clock(self, folder: Path, now_ns: int) -> None:
        """Files below `folder` are stamped by a server whose clock reads `now_ns`."""
        self._skews[str(folder)] = now_ns - time.time_ns()
        noted = self.signatures.items()
        self.unsettled.update(path for path, found in noted if found and not self.is_settled(path, found))

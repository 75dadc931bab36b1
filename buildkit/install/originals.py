"""Backups of the package's files as they were before buildkit touched them.

The copies mirror the package, with their modes and times, so they can be told apart and put back
even if the ledger is lost.
"""

import base64
import contextlib
import csv
import functools
import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from buildkit.base import digests, documents, files, stats
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.base.errors import Failure
from buildkit.install import bytecode
from buildkit.model.project import Project

# Among the copies, for the files of the project's other packages.
_UP = "(up)/"


class Wheel:
    """What the installed wheel's RECORD says of its files. `stamp` tells one install from the next."""

    def __init__(self, project: Project, stamp: str) -> None:
        self._record, self._installed, self.stamp = project.python.wheel_record, project.installed, stamp

    @classmethod
    def read(cls, project: Project, known: Digests) -> "Wheel":
        record = project.python.wheel_record
        if record and (signature := known.seen.note(record)):
            # Container layers keep times to the second.
            return cls(project, f"{known.file(record)} {stats.unpack(signature).mtime_ns // 10**9}")
        return cls(project, ABSENT)

    def lists(self, path: str) -> bool:
        return path in self._hashes

    def importable(self) -> list[str]:
        """The wheel's files, without bytecode and metadata."""
        return [path for path in self._hashes if not (path.endswith(".pyc") or ".dist-info/" in path)]

    def wrote(self, path: str, copy: Path | None = None) -> bool:
        """Whether a file of the package, or a copy of it, is as the wheel shipped it."""
        file = copy or self._installed / path
        if not (self.lists(path) and file.is_file()):
            return False
        encoded = base64.urlsafe_b64encode(bytes.fromhex(digests.sha256(file))).decode().rstrip("=")
        return self._hashes[path] == f"sha256={encoded}"

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        if not self._record or self.stamp == ABSENT:
            return {}
        package = os.path.relpath(self._installed, Path(self._record).parent.parent.resolve())
        rows = csv.reader(files.read_text(self._record).splitlines())
        inside = (row for row in rows if len(row) > 1 and not row[0].startswith(".."))
        hashes = {os.path.relpath(f"/{row[0]}", f"/{package}"): row[1] for row in inside}
        return {} if package.startswith("..") else hashes


class Ledger(Struct, frozen=True):
    # The install of the wheel that the backups were made from.
    wheel: str
    # Per file, the digest of its original; ABSENT for one that buildkit added.
    files: dict[str, str]


class Originals:
    """The backups, and their ledger. `placed` holds the digests that the pin expects."""

    def __init__(self, project: Project, folder: Path, wheel: Wheel, placed: dict[str, str]) -> None:
        self._project, self._wheel, self._placed = project, wheel, placed
        self._copies, self._ledger_path = folder / "originals", folder / "originals.json"

    def load(self, known: Digests) -> "Originals":
        known.seen.note(self._ledger_path)
        self._saved = ledger = documents.load_if_intact(self._ledger_path, Ledger)
        self.was_damaged = ledger is None and (self._ledger_path.exists() or bool(self._placed))
        if ledger is None:
            ledger = self._rediscover() if self.was_damaged else Ledger(self._wheel.stamp, {})
        # `digests` are the backups that still stand for what the environment would hold without buildkit.
        self._reinstalled = {path for path in ledger.files if self._was_reinstalled(path, ledger, known)}
        self.digests = {path: each for path, each in ledger.files.items() if path not in self._reinstalled}
        return self

    def copy_of(self, path: str) -> Path:
        return self._copies / path.replace("../", _UP)

    def checked_copy_of(self, path: str) -> Path | None:
        """The backup to put back; None if there was no such file."""
        if self.digests[path] == ABSENT:
            return None
        copy = self.copy_of(path)
        if not copy.exists() or digests.of_file(copy) != self.digests[path]:
            hint = "Reinstall the package's wheel, and run this again."
            raise Failure("damaged", f"the backup {copy} is lost or damaged", hint)
        return copy

    def keep(self, paths: Iterable[str]) -> None:
        """Backs up the files that have no backup yet, with their bytecode."""
        # An outdated backup leaves the ledger before a new one takes its place.
        self._save()
        for path in paths:
            if path not in self.digests:
                for name in [path, *bytecode.cached_forms(path, self._project.python)]:
                    self._discard(name)
                    source, copy = self._project.installed_at(name), self.copy_of(name)
                    if os.path.lexists(source):
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        files.clone(source, copy)
                        files.sync_folder(copy.parent)
                exists = self.copy_of(path).exists()
                self.digests[path] = digests.of_file(self.copy_of(path)) if exists else ABSENT
        self._save()

    def release(self, paths: list[str]) -> None:
        """Drops the backups of files that are as they were again, and those that a wheel has outdated."""
        for path in paths:
            del self.digests[path]
        self._save()
        for path in [*paths, *sorted(self._reinstalled)]:
            if path not in self.digests:
                for name in [path, *bytecode.cached_forms(path, self._project.python)]:
                    self._discard(name)

    def _save(self) -> None:
        ledger = Ledger(self._wheel.stamp, dict(self.digests))
        if ledger != self._saved:
            documents.save(self._ledger_path, ledger)
            self._saved = ledger

    def _discard(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self.copy_of(path).unlink()
            files.remove_empty_parents(self.copy_of(path), below=self._copies)

    def _was_reinstalled(self, path: str, ledger: Ledger, known: Digests) -> bool:
        """Whether pip has since replaced or removed the file, which makes what it left the original."""
        present = known.file(self._project.installed_at(path))
        another_install = ledger.wheel != self._wheel.stamp
        if present == self._placed.get(path) != ABSENT:
            return another_install and self._wheel.wrote(path)
        if another_install:
            return self._wheel.lists(path) == (present != ABSENT)
        return self._wheel.wrote(path)

    def _rediscover(self) -> Ledger:
        copies = (p for p in self._copies.rglob("*") if p.is_file() and p.parent.name != "__pycache__")
        found = {os.path.relpath(p, self._copies).replace(_UP, "../"): digests.of_file(p) for p in copies}
        added = {path: ABSENT for path in self._placed if not self._wheel.lists(path)}
        return Ledger(self._wheel.stamp, added | found)

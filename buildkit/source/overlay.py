"""The copy of the checkout on local disk that the backend builds."""

import contextlib
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from buildkit.base import cachefile, digests, files, mounts, stats
from buildkit.base.digests import ABSENT
from buildkit.base.errors import Failure, some
from buildkit.base.events import Events
from buildkit.model.project import WorkDir
from buildkit.model.snapshot import Entry, Snapshot
from buildkit.source import git

# buildkit writes its own in the overlay, with the project's presets in it.
PRESETS = "CMakePresets.json"
PROJECT_PRESETS = "CMakePresets.project.json"


class _Ledger(NamedTuple):
    # Per file that buildkit put there: its version, its mtime and a hash of its stat, with spaces between.
    lines: dict[str, str]
    # The digests of those that CMake has written over.
    rewritten: dict[str, str]
    # The folders that were made although they hold no file.
    folders: list[str]


class Overlay:
    def __init__(self, work: WorkDir) -> None:
        self._work = work
        self._root, self._boot = f"{work.overlay}/", stats.boot().encode()
        self._ledger_path = work.path / "overlay.index"

    def path(self, name: str) -> Path:
        return self._work.overlay / (PROJECT_PRESETS if name == PRESETS else name)

    def is_usable(self) -> bool:
        return self._load() is not None

    def clear(self) -> None:
        """Removes the overlay, and the build tree, which counts on the sources that CMake generated here."""
        self._ledger_path.unlink(missing_ok=True)
        for folder in (self._work.build, self._work.stash, self._work.overlay):
            files.remove_tree(folder)

    def sync(self, source: Path, snapshot: Snapshot, events: Events) -> Snapshot:
        """Copies what differs, and returns what the overlay then holds: a file may be saved meanwhile."""
        if (ledger := self._load()) is None:
            if self._work.overlay.exists() or self._work.build.exists():
                cause = "the overlay or its index was damaged or another version's"
                events.say("repaired", f"{cause}: starting afresh")
            self.clear()
            ledger = _Ledger({}, {}, [])
        return self._sync(source, snapshot, ledger)

    def restore_rewritten(self, source: Path, snapshot: Snapshot) -> None:
        """Puts the checkout's files back where CMake has written over them, even in a run that failed."""
        ledger = self._load()
        assert ledger
        ledger.lines.update(dict.fromkeys(ledger.rewritten, ""))
        now = self._sync(source, snapshot, ledger).files
        if now != snapshot.files:
            saved = sorted({name for name, _ in now.items() ^ snapshot.files.items()})
            raise Failure("edited", f"{some(saved)} was saved while it was being copied", "Run it again.")

    def adopt_rewritten(self) -> list[str]:
        """Accepts the files that CMake generated over ours, so that the next sync leaves them alone."""
        ledger = self._load()
        assert ledger
        for name, line in ledger.lines.items():
            version, mtime, _ = line.split(" ")
            if (now := self._line(name, version)) != line:
                digest = self._digest(name)
                if now.split(" ")[1] != mtime or digest != version.removesuffix("x"):
                    ledger.rewritten[name] = digest
                ledger.lines[name] = self._line(name, version)
        self._save(ledger)
        return list(ledger.rewritten)

    def additions(self, snapshot: Snapshot) -> Iterator[str]:
        """The files and folders that a build has put there, parents first."""
        folders = git.folders([*snapshot.files, *snapshot.looked_for])
        for path in files.below(self._work.overlay):
            name = path[len(self._root) :]
            if not (name in snapshot.files or name in folders or name in (PRESETS, PROJECT_PRESETS)):
                yield path

    def accessed(self, names: Iterable[str]) -> list[str]:
        """Those of the files that were read since their access times were zeroed."""

        def was_read(name: str) -> bool:
            try:
                return bool(os.stat(self._root + name).st_atime_ns)
            except stats.MISSING:
                return False

        return list(filter(was_read, names))

    def _sync(self, source: Path, snapshot: Snapshot, ledger: _Ledger) -> Snapshot:
        lines, folders = ledger.lines, sorted(path for path in snapshot.looked_for if path.endswith("/"))
        gone = [name for name in lines if name not in snapshot.files]
        wanted = ((name, _version(entry)) for name, entry in snapshot.files.items())
        doubted = [name for name, now in wanted if name not in lines or lines[name] != self._line(name, now)]
        for name in set(ledger.folders) - set(folders):
            files.remove_empty_parents(self._work.overlay / name / "_", below=self._work.overlay)
        outdated = [name for name in doubted if not self._is_intact(name, snapshot.files[name], ledger)]
        if gone or outdated:
            # Noted first, so that after a kill every file that may be there is known to be ours.
            lines.update(dict.fromkeys(outdated, ""))
            self._save(ledger)
        for name in gone:
            with contextlib.suppress(*stats.MISSING, IsADirectoryError):
                self.path(name).unlink()
            files.remove_empty_parents(self.path(name), below=self._work.overlay)
            del lines[name]
            ledger.rewritten.pop(name, None)
        frozen = dict(snapshot.files) if outdated else snapshot.files
        remote = any(map(mounts.is_remote, (source, self._work.path)))
        copied = stats.each(lambda name: self._copy(source, name, snapshot), outdated, remote=remote)
        for name, entry in zip(outdated, copied, strict=True):
            ledger.rewritten.pop(name, None)
            if entry:
                frozen[name], lines[name] = entry, self._line(name, _version(entry))
            else:
                del frozen[name], lines[name]
        for name in folders:
            (self._work.overlay / name).mkdir(parents=True, exist_ok=True)
        if gone or doubted or folders != ledger.folders:
            self._save(ledger._replace(folders=folders))
        return msgspec.structs.replace(snapshot, files=frozen)

    def _is_intact(self, name: str, entry: Entry, ledger: _Ledger) -> bool:
        """Whether a copy is right although its stat has changed, as when reads are watched. Notes its new stat."""
        if not ledger.lines.get(name, "").startswith(f"{_version(entry)} "):
            return False
        if self._digest(name) != ledger.rewritten.get(name, entry.digest):
            return False
        if name not in ledger.rewritten and os.access(self.path(name), os.X_OK) != entry.executable:
            return False
        ledger.lines[name] = self._line(name, _version(entry))
        return True

    def _digest(self, name: str) -> str:
        """The digest of a copy, which is left marked as unread."""
        path = self.path(name)
        try:
            digest = digests.of_file(path)
        except (*stats.MISSING, IsADirectoryError, PermissionError):
            return ABSENT
        os.utime(path, ns=(0, path.stat().st_mtime_ns))
        return digest

    def _line(self, name: str, version: str) -> str:
        signature = stats.signature(self._root + (PROJECT_PRESETS if name == PRESETS else name))
        if signature is None:
            return f"{version} - -"
        return f"{version} {stats.unpack(signature).mtime_ns:x} {zlib.crc32(signature + self._boot):x}"

    def _copy(self, source: Path, name: str, snapshot: Snapshot) -> Entry | None:
        """Copies a file. The copy gets a fresh mtime, whatever the source's says, and is marked as unread."""
        copy, entry, instead = self.path(name), snapshot.files[name], snapshot.replaced.get(name)
        files.remove_tree(copy)
        try:
            stream = open(source / name, "rb", buffering=0) if instead is None else io.BytesIO(instead)  # noqa: SIM115
        except (*stats.MISSING, IsADirectoryError):
            return None
        copy.parent.mkdir(parents=True, exist_ok=True)
        with stream, open(copy, "wb") as target:
            digest = digests.copy(stream, target)
            target.flush()
            os.fchmod(target.fileno(), 0o755 if entry.executable else 0o644)
            os.utime(target.fileno(), ns=(0, os.fstat(target.fileno()).st_mtime_ns))
        return entry if digest == entry.digest else entry._replace(digest=digest)

    def _load(self) -> _Ledger | None:
        saved = cachefile.load(self._ledger_path)
        return _Ledger(*saved) if isinstance(saved, tuple) and self._work.overlay.is_dir() else None

    def _save(self, ledger: _Ledger) -> None:
        cachefile.save(self._ledger_path, tuple(ledger))


def _version(entry: Entry) -> str:
    return entry.digest + "x" * entry.executable

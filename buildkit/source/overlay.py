"""The copy of the checkout on local disk that CMake sees."""

import contextlib
import os
from pathlib import Path

from buildkit.base import cachefile, digests, files, mounts, stats
from buildkit.base.events import Events
from buildkit.model.project import WorkDir
from buildkit.model.snapshot import Entry, Snapshot

# buildkit writes its own in the overlay, with the project's presets in it.
PRESETS = "CMakePresets.json"
PROJECT_PRESETS = "CMakePresets.project.json"

# Per file that buildkit put there: its version, a space, and its stamp once written.
_Ledger = dict[str, str]


class Overlay:
    def __init__(self, work: WorkDir) -> None:
        self._work = work
        self._ledger_path = work.path / "overlay.index"

    def path(self, name: str) -> Path:
        return self._work.overlay / (PROJECT_PRESETS if name == PRESETS else name)

    def clear(self) -> None:
        """The build tree goes too: it counts on the sources that CMake generated here."""
        self._ledger_path.unlink(missing_ok=True)
        files.remove_tree(self._work.build)
        files.remove_tree(self._work.overlay)

    def sync(self, source: Path, snapshot: Snapshot, events: Events) -> Snapshot:
        """Copies what differs, and returns what the overlay then holds: a file may be saved meanwhile."""
        ledger: _Ledger | None = cachefile.load(self._ledger_path)
        if ledger is None or not self._work.overlay.is_dir():
            if self._work.overlay.exists() or self._work.build.exists():
                events.say(
                    "repaired", "the overlay or its index was damaged or another version's: starting afresh"
                )
            self.clear()
            ledger = {}
        gone = [name for name in ledger if name not in snapshot.files]
        outdated = [
            name
            for name, entry in snapshot.files.items()
            if name not in ledger or ledger[name] != self._line(name, _version(entry))
        ]
        if not (gone or outdated):
            return snapshot
        # Noted first, so that after a kill every file that may be there is known to be ours.
        ledger.update(dict.fromkeys(outdated, ""))
        cachefile.save(self._ledger_path, ledger)
        for name in gone:
            with contextlib.suppress(*stats.MISSING, IsADirectoryError):
                self.path(name).unlink()
            files.remove_empty_parents(self.path(name), below=self._work.overlay)
            del ledger[name]

        def copy(name: str) -> Entry | None:
            return self._copy(source / name, self.path(name), snapshot.files[name])

        frozen = dict(snapshot.files)
        copied = stats.each(copy, outdated, remote=any(map(mounts.is_remote, (source, self._work.path))))
        for name, entry in zip(outdated, copied, strict=True):
            if entry:
                frozen[name], ledger[name] = entry, self._line(name, _version(entry))
            else:
                del frozen[name]
                ledger.pop(name, None)
        cachefile.save(self._ledger_path, ledger)
        return Snapshot(frozen, snapshot.no_git)

    def adopt_rewritten(self) -> list[str]:
        """Accepts the files that CMake generated over ours, so that the next sync leaves them alone."""
        ledger: _Ledger = cachefile.load(self._ledger_path)
        lines = ((name, self._line(name, line.partition(" ")[0])) for name, line in ledger.items())
        rewritten = {name: line for name, line in lines if line != ledger[name]}
        if rewritten:
            cachefile.save(self._ledger_path, ledger | rewritten)
        return list(rewritten)

    def _line(self, name: str, version: str) -> str:
        """The stamp leaves out the ctime, which zeroing the access time changes."""
        signature = stats.signature(f"{self._work.overlay}/{PROJECT_PRESETS if name == PRESETS else name}")
        found = signature and stats.unpack(signature)
        return f"{version} {found.size:x} {found.mtime_ns:x} {found.inode:x}" if found else f"{version} "

    def _copy(self, source: Path, copy: Path, entry: Entry) -> Entry | None:
        """The copy gets a fresh local mtime, whatever the source's says."""
        if copy.is_dir():
            files.remove_tree(copy)
        copy.unlink(missing_ok=True)
        try:
            stream = open(source, "rb", buffering=0)  # noqa: SIM115
        except (*stats.MISSING, IsADirectoryError):
            return None
        copy.parent.mkdir(parents=True, exist_ok=True)
        with stream, open(copy, "wb") as target:
            digest = digests.copy(stream, target)
            os.fchmod(target.fileno(), 0o755 if entry.executable else 0o644)
        return entry if digest == entry.digest else entry._replace(digest=digest)


def _version(entry: Entry) -> str:
    return entry.digest + "x" * entry.executable

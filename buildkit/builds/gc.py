"""Frees space: old builds, the files that only they held, the work dirs of checkouts that are gone, and caches."""

import contextlib
import os
from pathlib import Path

from msgspec import Struct

from buildkit.base import files
from buildkit.base.errors import some
from buildkit.base.lock import is_locked
from buildkit.model.project import Project
from buildkit.session import OWNER, Session
from buildkit.shim import cache
from buildkit.store import pins, recordings
from buildkit.store.builds import RECORD


class GcReport(Struct, frozen=True):
    dry_run: bool
    removed: list[int]
    kept: list[int]
    work_dirs: list[Path]
    freed_bytes: int


def free_space(session: Session, *, keep: int, cache_bytes: int, dry_run: bool) -> GcReport:
    """Removes what is not kept. `session` must have the whole store, which holds no backup that `restore` needs."""
    store, pin = session.store, session.site.pin
    kept = {record.id for record in store.records[:keep]} | set(store.names().values())
    kept |= {build for note in pins.notes(store) for build in note.builds}
    if pin and pin.store == store.id:
        kept.update(pins.held_by(pin))

    # What a damaged record, name or pin stood for is unknown, so it may be any of them.
    if doubtful := [*store.damaged, *store.unreplaced("names"), *store.unreplaced(pins.FOLDER)]:
        session.events.warn(
            f"{some(map(str, doubtful))} is damaged, so no build is removed. "
            "If it is a name or a pin, give that again, or delete the .damaged file"
        )
        kept = set(store.ids())
    unreadable = {each for each in store.ids() if (store.build_folder(each) / f"{RECORD}.damaged").exists()}
    stored = {record.id for record in store.records}
    folders = [store.build_folder(build) for build in store.ids() if build not in kept | unreadable]
    doomed = []
    for folder in folders:
        doomed += sorted(filter(Path.is_file, folder.rglob("*")), key=lambda path: path.name != RECORD)
    if not doubtful:
        records = [record for record in store.records if record.id in kept]
        needed = {file.sha256 for record in records for file in record.installs().values() if file}
        for record in records:
            needed |= {part for target in record.targets.values() for part in (target.inputs, target.outside)}
        doomed += store.objects.unneeded(needed) + session.confirmations.unneeded(records)
    abandoned = _abandoned(session.project)
    trees = [*abandoned, *_leftovers(session)]
    freed = sum(path.stat().st_size for path in doomed) + sum(map(_size, trees))
    freed += cache.trim(session.project.work.cache, cache_bytes, dry_run=dry_run)
    if not dry_run:
        for folder in trees:
            files.remove_tree(folder)
        for path in doomed:
            path.unlink(missing_ok=True)
        for folder in folders:
            # The highest id keeps its empty folder, so that no id is ever given twice.
            if folder.name != str(store.ids()[0]):
                files.remove_tree(folder)
        for folder in store.objects.folder.glob("*"):
            with contextlib.suppress(OSError):  # Only an empty one goes.
                folder.rmdir()
    return GcReport(dry_run, sorted(stored - kept), sorted(stored & kept), abandoned, freed)


def _leftovers(session: Session) -> list[Path]:
    """What sweeps, and commands that were killed, have left. Temporary folders went when this command began."""
    home, half_written = session.project.work.path.parent, f".*{files.TEMPORARY_SUFFIX}"
    folders = (session.store.folder, session.site.folder, home)
    found = [path for folder in folders for path in folder.rglob(half_written)]
    # Release 0.3.0 kept a recording in the work dir until it was whole.
    found += [*home.glob("*.audit"), *home.glob("lane-*"), *home.glob("recording-*")]
    return [*found, *recordings.leftovers(session.store)]


def _abandoned(project: Project) -> list[Path]:
    """The work dirs whose checkouts are gone. A locked one is another container's, which still has its own."""
    owners = filter(Path.is_file, project.work.cache.parent.glob(f"*/{OWNER}"))
    orphans = (owner.parent for owner in owners if not os.path.lexists(owner.read_bytes()))
    return sorted(folder for folder in orphans if not is_locked(folder / "lock"))


def _size(folder: Path) -> int:
    total = 0
    for path in files.below(folder):
        with contextlib.suppress(OSError):
            total += os.lstat(path).st_size
    return total

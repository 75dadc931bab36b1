"""Frees space: old builds, the files that only they held, the work dirs of checkouts that are gone, and caches."""

import contextlib
import os
from pathlib import Path

from msgspec import Struct

from buildkit.base import files
from buildkit.base.errors import some
from buildkit.project import work_dirs
from buildkit.session import Session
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
    """`session` must have the whole store to itself. The backups that `restore` needs are not in it."""
    store, pin = session.store, session.site.pin
    kept = {record.id for record in store.records[:keep]} | set(store.names().values())
    kept |= {build for note in pins.notes(store) for build in note.builds}
    if pin and pin.store == store.id:
        kept |= {pin.build, *pin.history[-1:]}
    needed = set()
    for record in store.records:
        if record.id in kept:
            needed |= {file.sha256 for file in record.installs().values() if file}
            needed |= {part for target in record.targets.values() for part in (target.inputs, target.outside)}

    # What a damaged record, name or pin stood for is unknown, so it may be any of them.
    if doubtful := [*store.damaged, *store.unreplaced("names"), *store.unreplaced(pins.FOLDER)]:
        session.events.warn(
            f"{some(map(str, doubtful))} is damaged, so no build is removed. "
            "If it is a name or a pin, give that again, or delete the .damaged file"
        )
        kept = set(store.ids())
    unreadable = {
        build for build in store.ids() if (store.build_folder(build) / f"{RECORD}.damaged").exists()
    }
    removed = [record.id for record in store.records if record.id not in kept]
    folders = [store.build_folder(build) for build in store.ids() if build not in kept | unreadable]
    doomed = [
        path
        for folder in folders
        for path in sorted(folder.rglob("*"), key=lambda path: path.name != RECORD)
        if path.is_file()
    ]
    doomed += [] if doubtful else store.objects.unneeded(needed)
    if not doubtful:
        doomed += session.confirmations.unneeded(record for record in store.records if record.id in kept)
    abandoned = work_dirs.abandoned(session.project)
    leftovers = _leftovers(session)
    freed = sum(path.stat().st_size for path in doomed) + sum(map(work_dirs.size, [*abandoned, *leftovers]))
    freed += cache.trim(session.project.work.cache, cache_bytes, dry_run=dry_run)
    if not dry_run:
        for folder in (*abandoned, *leftovers):
            files.remove_tree(folder)
        for path in doomed:
            path.unlink(missing_ok=True)
        for folder in folders:
            # The highest id keeps its empty folder, so that no id is ever given twice.
            if folder.name != str(store.ids()[0]):
                files.remove_tree(folder)
        _remove_empty_folders(store.objects.folder)
    return GcReport(
        dry_run, sorted(removed), sorted(kept & {record.id for record in store.records}), abandoned, freed
    )


def _leftovers(session: Session) -> list[Path]:
    """What commands that were killed have left. Their temporary folders went when this command began."""
    home, half_written = session.project.work.path.parent, f".*{files.TEMPORARY_SUFFIX}"
    found = [*session.store.folder.rglob(half_written), *session.site.folder.rglob(half_written)]
    # Release 0.3.0 kept a recording in the work dir until it was whole.
    found += [*home.glob("*.audit"), *home.glob("recording-*"), *home.rglob(half_written)]
    return [*found, *recordings.leftovers(session.store)]


def _remove_empty_folders(parent: Path) -> None:
    for folder in parent.glob("*"):
        with contextlib.suppress(OSError):
            os.rmdir(folder)

"""Part of gate 5: no cache of the service holds code that was compiled at run time before the install."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from buildkit.base import digests, files, process
from buildkit.install import jit_caches
from buildkit.install.jit_caches import JitCache
from buildkit.install.processes import Process
from buildkit.model.gate import Finding
from buildkit.model.record import Record
from buildkit.session import Session


def judge(
    session: Session, record: Record, env: Mapping[str, str], services: Iterable[Process]
) -> Iterator[Finding]:
    """Looks at the caches that the live `services` use, or with none, those of one that starts with `env`."""
    project = session.project
    since, edited = last_edit(session, record)
    if not edited:
        return
    live = {each: each.variables for each in services}
    for cache in jit_caches.of_project(project):
        found = (jit_caches.folders_of(cache, each or env, project) for each in live.values() or [env])
        for folder in dict.fromkeys(folder for folders in found for folder in folders):
            if files.relative_to(str(folder), jit_caches.private_home(project)):
                continue
            if old := _older_entry(cache, folder, since, project.package):
                yield _finding(cache, folder, old, edited)
            for each in live:
                if any(
                    mapped.deleted and files.relative_to(mapped.path, folder)
                    for mapped in each.mappings or ()
                ):
                    text = f"{each} still runs code from {folder}, which was cleared after it started"
                    yield Finding("fail", text, "Restart the service.")


def own_caches(session: Session, record: Record) -> dict[str, str]:
    """The variables that keep a service which buildkit starts from the caches of other Python files."""
    project = session.project
    if not last_edit(session, record)[1]:
        return {}
    wheel = session.digests.file(project.python.wheel_record) if project.python.wheel_record else None
    return jit_caches.private(
        project, digests.of_values(record.package_digest, project.python.executable, wheel)
    )


def last_edit(session: Session, record: Record) -> tuple[float, str]:
    """When an install last changed a file of the package that is no library, and which. Going back counts too."""
    project, pin = session.project, session.site.pin
    earlier = filter(None, map(session.store.record, pin.history if pin else []))
    root = project.python.package_folder if project.editable else project.installed
    changes = [(0.0, "")]
    for path in {path for each in (record, *earlier) for path in each.package_changes}:
        file = os.path.normpath(f"{root}/{path}")
        # A deleted file has changed its folder.
        with contextlib.suppress(OSError):
            changes.append((os.stat(file if os.path.exists(file) else os.path.dirname(file)).st_ctime, path))
    return max(changes)


def _older_entry(cache: JitCache, folder: Path, since: float, package: str) -> Path | None:
    for path in folder.glob(cache.code):
        with contextlib.suppress(OSError):
            is_old = path.is_file() and path.stat().st_mtime < since
            if is_old and (not cache.names_source or os.fsencode(f"/{package}/") in files.read(path)):
                return path
    return None


def _finding(cache: JitCache, folder: Path, entry: Path, edited: str) -> Finding:
    # Of the other caches, it is not known whose code an entry is.
    is_ours = cache.names_source or cache.package
    folder = entry.parent.parent if cache.names_source else folder
    doomed = [path for part in cache.parts for path in sorted(folder.glob(part))] or [folder]
    text = f"{cache.owner}'s cache {folder} holds {entry.stem if is_ours else 'code'}, from before {edited} changed"
    fix = f"Stop the service, clear it with `{process.quote(['rm', '-r', *doomed])}`, and start again."
    return Finding("fail" if is_ours else "unproven", text, fix)

"""A node's part in an install: stage, commit or restore, and say what it then holds.

Its store mirrors the last few builds of the checkout's, under the same ids, on the node's local disk.
So its pin is the one that the checkout's machine would write there. The mirror may be lost at any time.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from buildkit.base import digests, documents, files, workroot
from buildkit.base.errors import Failure, some
from buildkit.builds import installed, switch
from buildkit.cluster.messages import Answer, Setup
from buildkit.install.site import digest_of
from buildkit.model.project import Surroundings
from buildkit.model.record import Record
from buildkit.project.resolve import Request
from buildkit.session import Session
from buildkit.store.builds import RECORD, Identity, Store

_BUILDS_KEPT = 4
# The builds that this process has seen load. `compare` installs the same two again and again.
_loaded: set[str] = set()


def mirror_request(setup: Setup, python: str) -> Request:
    root = workroot.claim(os.path.expanduser(os.environ.get("BUILDKIT_WORK_DIR") or workroot.default()))
    # Not the work dir that a buildkit with no checkout has here: that one may be asking, and holds its lock.
    home = Path(root, "nodes", digests.of_values(python, setup.package)[:12])
    store = home / f"store-{setup.store}"
    if setup.store:
        files.write_if_changed(store / "store.json", documents.encode(Identity(setup.store)))
    own = {"python": python, "work_dir": str(home), "state_dir": str(store), "preset": setup.preset_name}
    settings = setup.settings | own
    return Request(None, settings, needs_checkout=False, package=setup.package, of_node=setup.preset)


def stage(session: Session, record: Record, made_for: Surroundings, given: Path, *, overwrite: bool) -> None:
    project, name = session.project, f"build {record.id}"
    switch.require_surroundings(project, record, made_for, name, "Run every node in the same image.")
    switch.require_archs(project, record, name, "Add that arch to arch in buildkit.toml.")
    edited = _differing(session, record, record.package_changes) if project.editable else []
    if edited:
        message = f"it imports from a checkout of its own, which has another {some(edited)}"
        raise Failure("editable", message, "Bring that checkout up to date: buildkit edits none.")
    _take_in(session.store, record, given)
    session.installer(overwrite=overwrite).require_possible(record)
    if record.digest not in _loaded:
        switch.try_loading(session, record, list(record.targets))
        _loaded.add(record.digest)


def commit(session: Session, record: Record, *, overwrite: bool) -> list[str]:
    installer = session.installer(overwrite=overwrite)
    changed = [] if installer.holds(record) else installer.install(record)
    installed.warn_of_old_processes(session, record)
    return changed


def restore(session: Session) -> list[str]:
    changed = session.installer().restore()
    _keep_only(session.store, [])  # What was displaced stays.
    return changed


def missing(session: Session, record: Record) -> list[str]:
    """The files whose content is not the build's, whoever installed them, and those left of another."""
    site, wanted = session.site, record.installs()
    others = site.originals.digests.keys() - wanted.keys()
    left = sorted(path for path in others if site.pin and site.pin.files.get(path))
    return _differing(session, record, wanted) + left


def holding(session: Session) -> tuple[int | None, str]:
    site = session.site
    if site.pin_damaged:
        return None, "a damaged pin"
    if not site.pin:
        return None, "an interrupted install" if site.interrupted() else "the files from before buildkit"
    if site.pin.store != session.store.id:
        return None, "a build from another checkout or from a file"
    if site.interrupted():
        return None, f"build {site.pin.build}, under an interrupted install"
    if drift := site.drift():
        return None, f"build {site.pin.build}, but for {some(drift)}"
    return site.pin.build, f"build {site.pin.build}"


def with_holdings(answer: Answer, session: Session, record: Record | None) -> Answer:
    session.site.reload()
    build, words = holding(session)
    has_record = bool(record and session.installer().holds(record) and not missing(session, record))
    lacks = _lacks(session.store, record) if record else []
    return msgspec.structs.replace(answer, build=build, holds=words, has_record=has_record, lacks=lacks)


def _differing(session: Session, record: Record, paths: Iterable[str]) -> list[str]:
    wanted = record.installs()
    return [path for path in paths if session.site.digest(path) != digest_of(wanted[path])]


def _lacks(store: Store, record: Record) -> list[str]:
    return [file.sha256 for file in record.installs().values() if file and not store.objects.holds(file)]


def _take_in(store: Store, record: Record, given: Path) -> None:
    """Adds a build to the mirror. `given` holds the files that it lacks, by their SHA-256."""
    for sha256 in _lacks(store, record):
        if (given / sha256).exists():
            store.objects.add(given / sha256)
    documents.save(store.build_folder(record.id) / RECORD, record)
    newest_first = sorted(store.ids(), key=lambda build: -store.build_folder(build).stat().st_mtime)
    _keep_only(store, newest_first[:_BUILDS_KEPT])


def _keep_only(store: Store, builds: list[int]) -> None:
    for build in set(store.ids()).difference(builds):
        files.remove_tree(store.build_folder(build))
    records = filter(None, map(store.record, builds))
    needed = {file.sha256 for record in records for file in record.installs().values() if file}
    for path in store.objects.unneeded(needed):
        path.unlink()

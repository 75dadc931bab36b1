"""A node's part in an install: stage, commit or restore, and say what it then holds."""

from pathlib import Path

import msgspec

from buildkit.base.errors import Failure, some
from buildkit.builds import fit, installed, switch
from buildkit.cluster.messages import Answer
from buildkit.install.site import digest_of
from buildkit.model.record import Record
from buildkit.model.surroundings import Surroundings
from buildkit.node import mirror
from buildkit.session import Session

# The builds that this process has seen load. `compare` installs the same two again and again.
_loaded: set[str] = set()


def stage(session: Session, record: Record, made_for: Surroundings, given: Path, *, overwrite: bool) -> None:
    project, name = session.project, f"build {record.id}"
    fit.require_surroundings(project, record, made_for, name, "Run every node in the same image.")
    fit.require_archs(project, record, name, "Add that arch to arch in buildkit.toml.")
    if project.editable and (edited := _differing(session, record, list(record.package_changes))):
        message = f"it imports from a checkout of its own, which has another {some(edited)}"
        raise Failure("editable", message, "Bring that checkout up to date: buildkit edits none.")
    mirror.take_in(session.store, record, given)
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
    mirror.clear(session.store)
    return changed


def missing(session: Session, record: Record) -> list[str]:
    """By content, whoever installed it: the files that are not the build's, and those left of another."""
    site, wanted = session.site, record.installs()
    left = [
        path
        for path in site.originals.digests.keys() - wanted.keys()
        if site.pin and site.pin.files.get(path)
    ]
    return _differing(session, record, list(wanted)) + sorted(left)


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
    return msgspec.structs.replace(
        answer,
        build=build,
        holds=words,
        has_record=bool(record and session.installer().holds(record) and not missing(session, record)),
        lacks=mirror.lacks(session.store, record) if record else [],
    )


def _differing(session: Session, record: Record, paths: list[str]) -> list[str]:
    wanted = record.installs()
    return [path for path in paths if session.site.digest(path) != digest_of(wanted[path])]

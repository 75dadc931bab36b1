"""`export`: writes a stored build as one file or as a wheel, and says what may surprise its receiver."""

from pathlib import Path

from msgspec import Struct

from buildkit.base import elf
from buildkit.base.errors import Failure, UsageError, some
from buildkit.builds import unconfirmed
from buildkit.builds.exports import archive, wheel
from buildkit.model.inputs import Setting
from buildkit.model.record import Record
from buildkit.model.snapshot import Snapshot
from buildkit.model.surroundings import Surroundings
from buildkit.project.fingerprints import Fingerprints
from buildkit.session import Session
from buildkit.store.builds import PATCH


class ExportReport(Struct, frozen=True):
    build: int
    path: Path
    size: int
    unconfirmed: list[str]
    warnings: list[str]


def export(session: Session, record: Record, folder: Path, *, as_wheel: bool) -> ExportReport:
    store, events, standing = (
        session.store,
        session.events,
        session.confirmations.standing(record.targets.values()),
    )
    if failure := unconfirmed.failure(record, standing.differing):
        raise failure
    _require_made_here(session, record)
    stored = {}
    for name, file in record.installs().items():
        if file and not store.objects.holds(file):
            message = f"the stored {name} of build {record.id} is damaged or gone"
            raise Failure("damaged", message, "Check out its sources, and run `buildkit rebuild`.")
        if file:
            stored[file.sha256] = store.objects.path(file.sha256)
    if standing.unconfirmed:
        events.warn(
            f"{unconfirmed.remark(record.id, standing.unconfirmed)}. Run `buildkit audit --quick` first"
        )
    for name in record.libraries():
        folders = elf.load(stored[record.outputs()[name].sha256]).search_folders()
        if local := [each for each in folders if each.startswith("/")]:
            events.warn(f"the RUNPATH of {name} points to this machine: {some(local)}")
    if record.editable and not record.baseline:
        events.warn(
            "in an editable install with no baseline, edits of Python files are not known, and not exported"
        )

    names = [name for name, build in store.names().items() if build == record.id]
    label = [*names[:1], str(record.id), record.digest[:8]]
    if as_wheel:
        path = wheel.write(session, record, folder, label)
    else:
        identities = (identity for target in record.targets.values() for identity in target.accelerated())
        confirmed = list(filter(session.confirmations.is_confirmed, identities))
        manifest = archive.Manifest(record, Surroundings.of(session.project), confirmed)
        path = folder / f"{'-'.join([record.package, *label])}{archive.SUFFIX}"
        archive.write(path, manifest, stored, store.build_folder(record.id) / PATCH)
    return ExportReport(
        record.id, path.absolute(), path.stat().st_size, standing.unconfirmed, events.texts("warning")
    )


def _require_made_here(session: Session, record: Record) -> None:
    """The file will say that it is for this environment's Python and torch."""
    now = Fingerprints(session.project, Snapshot({}, None), session.digests)
    for target in record.targets.values():
        inputs = session.store.objects.inputs(target.inputs)
        for setting in map(Setting, ("python", "torch")):
            if inputs and inputs.digests.get(setting) != now.of(setting):
                message = f"build {record.id} was made for another {setting.name} than this environment has"
                raise UsageError(
                    "mismatch", message, f"Export it where {record.python} is as it was, or build it again."
                )

"""`export`: writes a stored build as one file or as a wheel, and says what may surprise its receiver."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from buildkit.base import elf, files, temporary
from buildkit.base.errors import Failure, UsageError, some
from buildkit.builds import fit, history, sources
from buildkit.builds.exports import archive, wheel
from buildkit.model.inputs import Setting
from buildkit.model.project import Surroundings
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.source import baseline as baselines
from buildkit.source import patch
from buildkit.store import recordings
from buildkit.store.builds import PATCH


class ExportReport(Struct, frozen=True):
    build: int
    path: Path
    size: int
    unconfirmed: list[str]
    warnings: list[str]


def export(
    session: Session, record: Record, folder: Path, *, as_wheel: bool, force: bool, handed_on: Sequence[str]
) -> ExportReport:
    """Writes the build into `folder`, with the recordings that are `handed_on`."""
    store, events = session.store, session.events
    standing = session.confirmations.standing(record.targets.values())
    if failure := history.differing_failure(record, standing.differing):
        raise failure
    finding = history.found_wrong(session, record)
    if finding and not force:
        raise Failure("wrong", finding, "Pass --force to export it all the same. Its verdict goes with it.")
    made_for = record.made_for or _made_for_this_environment(session, record)
    stored = {}
    for name, file in record.installs().items():
        if file and not store.objects.holds(file):
            raise history.lost_failure(record, name)
        if file:
            stored[file.sha256] = store.objects.path(file.sha256)
    if standing.unconfirmed:
        remark = history.unconfirmed_remark(record.id, standing.unconfirmed)
        events.warn(f"{remark}. Run `buildkit audit --quick` first")
    for name in record.libraries():
        folders = elf.load(stored[record.outputs()[name].sha256]).search_folders()
        if local := [each for each in folders if each.startswith("/")]:
            events.warn(f"the RUNPATH of {name} points to this machine: {some(local)}")
    if record.editable and not record.baseline:
        unknown = "edits of Python files are not known, and not exported"
        events.warn(f"in an editable install with no baseline, {unknown}")

    names = [name for name, build in store.names().items() if build == record.id]
    label = [*names[:1], str(record.id), record.digest[:8]]
    mode = files.readers_of(stored.values())
    if as_wheel:
        hint = "A wheel is made from the installed one. Export it without --wheel, or where that version is installed."
        fit.require_surroundings(session.project, record, made_for, f"build {record.id}", hint)
        path = wheel.write(session, record, folder, label, mode)
    else:
        identities = (identity for target in record.targets.values() for identity in target.accelerated())
        confirmed = list(filter(session.confirmations.is_confirmed, identities))
        handed = {name: recordings.load(store, name) for name in handed_on}
        for name, recording in handed.items():
            data = recordings.folder_of(store, name) / recordings.DATA
            stored |= {file: data / file for file in recording.files}
        mode &= 0o600 if handed else files.readers_of([store.build_folder(record.id) / PATCH])
        manifest = archive.Manifest(record, made_for, confirmed, names, store.verdict(record), handed)
        path = folder / f"{'-'.join([record.package, *label])}{archive.SUFFIX}"
        with temporary.beside(path) as first:
            archive.write(first, manifest, stored, _patch(session, record), mode)
    size = path.stat().st_size
    return ExportReport(record.id, path.absolute(), size, standing.unconfirmed, events.texts("warning"))


def _patch(session: Session, record: Record) -> bytes | None:
    """The build's patch, narrowed to its sources if release 0.3.0 or an earlier one may have made it."""
    store, path = session.store, session.store.build_folder(record.id) / PATCH
    with session.events.optional("the source patch is left out"):
        if not path.exists():
            return None
        # A build from a file is given a `made_for` whichever release made it, but it has no list of inputs.
        if record.made_for and store.objects.inputs(next(iter(record.targets.values())).inputs):
            return path.read_bytes()
        used = sources.used(session.project, sources.read_by(store, record.targets), record.package_changes)
        return patch.narrowed(path.read_bytes(), used)
    return None


def _made_for_this_environment(session: Session, record: Record) -> Surroundings:
    """What a build of 0.3.0 or earlier, which does not say, was made for: this environment, or it is refused."""
    project, now = session.project, session.bare_fingerprints()

    def refuse(what: str, where: str) -> NoReturn:
        message = f"build {record.id} was made for another {what} than this environment has"
        raise UsageError("mismatch", message, f"Export it where {where}, or build it again.")

    if record.baseline and project.has_checkout and not project.editable:
        baseline, _ = baselines.find(project, session.scan(), session.digests)
        if baseline and baseline.commit != record.baseline:
            refuse(f"version of {record.package}", "that version is installed")
    for target in record.targets.values():
        inputs = session.store.objects.inputs(target.inputs)
        for setting in map(Setting, ("python", "torch")):
            if inputs and inputs.digests.get(setting) != now.of(setting):
                refuse(setting.name, f"{record.python} is as it was")
    return Surroundings.of(project)

"""Installing a stored build, the one before it, or none.

A build that was made for other surroundings than this environment's is refused, which changes nothing.
"""

from collections.abc import Iterable

from msgspec import Struct

from buildkit.base import documents, files, units
from buildkit.base.errors import Failure, UsageError, some
from buildkit.builds import history, installed
from buildkit.cluster import installs
from buildkit.cluster.installs import NodeReport
from buildkit.install import package_changes, probe
from buildkit.model.inputs import in_words
from buildkit.model.project import Project, Surroundings
from buildkit.model.record import Record
from buildkit.project import archs
from buildkit.session import Session

_ROLLBACK = "rollback.json"


class UseReport(Struct, frozen=True):
    build: int
    up_to_date: bool
    targets: dict[str, installed.TargetReport]
    unconfirmed: list[str]
    differing: list[str]
    warnings: list[str]
    nodes: list[NodeReport]


class RestoreReport(Struct, frozen=True):
    restored: list[str]
    nodes: list[NodeReport]


class Rollback(Struct, frozen=True):
    """A rollback that has not reached every node yet. Run again, it must not go further back."""

    build: int


def holds(session: Session, record: Record) -> bool:
    """Whether a build is installed here and on every node of the cluster."""
    return session.installer().holds(record) and installs.hold(session, record)


def use(session: Session, record: Record, *, overwrite: bool = False, going_back: bool = False) -> UseReport:
    """Installs a stored build, unless it is installed already. `session` must be exclusive."""
    project, events, idle = session.project, session.events, holds(session, record)
    if project.editable or not idle or going_back:
        require_usable(session, record)
    if not idle or going_back:
        changed = install(session, record, overwrite=overwrite, going_back=going_back)
        installed.say_installed(session, record, changed)
    else:
        probe.require_found(project, record)
    installed.warn_of_old_processes(session, record)
    standing = session.confirmations.standing(record.targets.values())
    if standing.differing:
        events.warn(history.differing_remark(record, standing.differing))
    events.say("", f"build {record.id} {'is pinned already' if idle else 'pinned'}")
    targets = {
        name: installed.target_report(project, target, is_fresh=False, is_installed=True)
        for name, target in record.targets.items()
    }
    return UseReport(record.id, idle, targets, *standing, events.texts("warning"), installs.report(session))


def install(
    session: Session, record: Record, *, overwrite: bool = False, going_back: bool = False
) -> list[str]:
    """Installs a build here and on the cluster. Returns the files that changed."""
    project = session.project
    before = installed.schemas_before(project, None if session.site.drift() else session.pinned(), record)
    with installs.installing(session, record, overwrite=overwrite):
        if going_back and session.cluster:
            documents.save(session.site.folder / _ROLLBACK, Rollback(record.id))
        changed = session.installer(overwrite=overwrite).install(record, going_back=going_back)
        if not going_back:
            _forget_rollback(session)
    _forget_rollback(session)
    if warning := installed.schema_warning(before, record, project.service_env):
        session.events.warn(warning)
    return changed


def _forget_rollback(session: Session) -> None:
    if (path := session.site.folder / _ROLLBACK).exists():
        with session.events.optional("the next rollback may stay at this build"):
            path.unlink()


def rollback(session: Session, *, overwrite: bool = False) -> UseReport:
    pin, pinned = session.site.pin, session.pinned()
    if pinned and documents.load_if_intact(session.site.folder / _ROLLBACK, Rollback) == Rollback(pinned.id):
        session.events.say("repaired", f"the rollback to build {pinned.id} had not reached every node")
        report = use(session, pinned, overwrite=overwrite)
        _forget_rollback(session)
        return report
    if not (pin and pin.store == session.store.id and pin.history):
        hint = "`buildkit restore` puts back the files from before buildkit, and `buildkit use` installs any build."
        message = "no build was pinned in this environment before the present one"
        raise UsageError("no-earlier-build", message, hint)
    record = session.store.find(str(pin.history[-1]))
    if pin.digests[-2:-1] not in ([], [record.digest]):
        message = f"the build {record.id} that was pinned before came from a copy of this checkout"
        hint = "Run `buildkit rollback` there, or `buildkit use` here."
        raise UsageError("no-earlier-build", message, hint)
    return use(session, record, overwrite=overwrite, going_back=True)


def restore(session: Session) -> RestoreReport:
    with installs.restoring(session):
        changed = session.installer().restore()
    if changed:
        session.events.say("restore", some(session.project.in_wheel(path) for path in changed))
    if not (session.project.has_checkout or session.project.config.state_dir):
        files.remove_tree(session.store.folder)  # It lies in the environment, and its builds came from files.
    summary = f"{units.plural(len(changed), 'file')} restored" if changed else "nothing to restore"
    session.events.say("", f"{summary}: {session.project.package_place} is as it was without buildkit")
    return RestoreReport(changed, installs.report(session))


def require_usable(session: Session, record: Record) -> None:
    project = session.project
    if record.package != project.package:
        message = f"build {record.id} is of the package {record.package}"
        raise UsageError("unknown-build", message, "Choose another.")
    uses_checkout = project.editable or (record.editable and not record.baseline)
    if uses_checkout and package_changes.digest(session.scan().snapshot, project) != record.package_digest:
        raise Failure(
            "editable",
            f"build {record.id} was made with other Python files than the checkout has now, "
            "and in an editable install those are your sources",
            f"Check out that build's sources first: `buildkit show {record.id}` names its commit and patch.",
        )
    fingerprints = session.bare_fingerprints()
    for name, target in record.targets.items():
        outside = session.store.objects.inputs(target.outside)
        changes = fingerprints.changes(outside.digests if outside else {})
        whole = session.store.objects.holds_all(target)
        if whole and (outside is None or changes or record.python != project.python.executable):
            # It was proven to load with another torch, SDK or Python, so it has to prove that again.
            try_loading(session, record, [name])
            if changed := [in_words(change.input) for change in changes]:
                session.events.warn(f"{name} was built against other versions of {some(changed)}")


def try_loading(session: Session, record: Record, targets: Iterable[str]) -> None:
    project = session.project
    stored = {path: session.store.objects.path(file.sha256) for path, file in record.outputs().items()}
    with probe.ImportCheck(project, session.events, with_torch=bool(project.python.torch)) as importer:
        view = probe.make_view(project, stored, project.work.staging / ".view")
        for libraries in (record.targets[name].libraries for name in targets):
            for library in libraries:
                importer.load(view, library, libraries)


def require_surroundings(
    project: Project, record: Record, made_for: Surroundings, name: str, hint: str
) -> None:
    """Refuses a build, called `name` in the message, that is for another package, Python, torch or baseline."""
    ours = Surroundings.of(project)
    pairs = [("package", record.package, project.package), ("Python ABI", made_for.abi, ours.abi)]
    if made_for.torch:
        pairs.append(("torch", made_for.torch, ours.torch or "none"))
    pairs.append(("baseline", f"{record.package} {made_for.version}", f"{project.package} {ours.version}"))
    if made_for.commit and ours.commit:
        pairs.append(("baseline", f"commit {made_for.commit}", f"commit {ours.commit}"))
    for what, wanted, present in pairs:
        if wanted != present:
            message = f"{name} is for another {what}: {wanted}, and {project.python.executable} has {present}"
            raise UsageError("mismatch", message, hint)


def require_archs(project: Project, record: Record, name: str, hint: str) -> None:
    for target in record.targets.values():
        held = target.evidence.archs
        if held and (lacking := archs.lacking(project.archs, held)):
            both = f"{', '.join(held)}, and this machine has {', '.join(lacking)}"
            raise UsageError("mismatch", f"{name} is for another arch: {both}", hint)

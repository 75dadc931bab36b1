"""One rebuild: scan, plan, sync, build, install and pin."""

import importlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from buildkit.base import units
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Events
from buildkit.install import probe
from buildkit.model.record import Evidence, Record, Step, Target
from buildkit.plan import costs
from buildkit.project.resolve import Request
from buildkit.source.overlay import Overlay
from buildkit.store.builds import check_name
from buildkit.workflows import recording, report
from buildkit.workflows.idle import Stamp
from buildkit.workflows.session import Session, exclusive
from buildkit.workflows.survey import Survey, stored_build, survey

# Long enough for what was just written to get a signature that a later change cannot share.
_SETTLE_S = 0.025


class Options(NamedTuple):
    targets: tuple[str, ...] = ()
    force: bool = False
    clean: bool = False
    install: bool = True
    overwrite: bool = False
    name: str | None = None

    @property
    def forced(self) -> str:
        return "--clean" if self.clean else "--force" if self.force else ""


class _Made(NamedTuple):
    record: Record
    found: Survey
    evidence: dict[str, Evidence]
    is_new: bool


def rebuild(request: Request, options: Options, events: Events, stamp: Stamp | None = None) -> dict[str, Any]:
    """Returns the report. A `stamp` is left if the next run would have nothing to do."""
    started = time.time()
    if options.name is not None:
        check_name(options.name)
    with exclusive(request, events) as session:
        found = survey(session, list(options.targets), forced=options.forced)
        record = (
            stored_build(session, found, found.stored_targets())
            if found.asked and not found.to_build()
            else None
        )
        installer = session.installer(overwrite=options.overwrite)
        idle = record is not None and (not options.install or installer.holds(record))
        if not idle:
            _say_plan(session, found)
        if record and _has_package_files(session, record):
            made = _Made(record, found, {}, is_new=False)
        else:
            made, idle = _make(session, found, options, started), False
        record, found = made.record, made.found
        try:
            for plan in found.asked:
                probe.require_ops(
                    plan.name,
                    session.project.config.ops.get(plan.name, []),
                    record.targets[plan.name].evidence.ops,
                )
            if options.name:
                session.store.name(options.name, record.id)
            if options.install and not installer.holds(record):
                report.say_installed(session, record, installer.install(record))
            standing = _standing_warnings(session, found, record)
            settled = (
                (session, found) if idle else _look_again(session, found, record) if made.evidence else None
            )
            if options.install:
                report.warn_of_old_processes(session, record)
            outcome = (
                "is up to date"
                if idle
                else f"{'pinned' if options.install else 'stored'} in {units.duration(time.time() - started)}"
            )
            events.say("", f"build {record.id} {outcome}")
        finally:
            if made.is_new:
                recording.store_logs(session, record)
        if stamp and settled and options.install:
            _leave_stamp(stamp, *settled, record, standing)
        result = _report(session, found, record, made.evidence, installed=options.install)
        superseded = bool(made.evidence and not settled)
        return result | {
            "up_to_date": idle,
            "superseded": superseded,
            "warnings": events.texts("warning"),
            "repaired": events.texts("repaired"),
        }


def _say_plan(session: Session, found: Survey) -> None:
    events = session.events
    report.say_choices(session)
    if found.pinned and (changed := found.changed(session.project.package_dir)):
        events.say("changed", some(changed), changed=changed)
    for plan in found.asked:
        if plan.reason and not plan.reuse:
            events.say("build", f"{plan.name}: {plan.reason}")
        elif plan.reuse and not (found.pinned and found.pinned.id == plan.reuse[0]):
            events.say("reuse", f"{plan.name} of build {plan.reuse[0]}, which had the same inputs")
    if drift := session.site.drift():
        events.say(
            "repaired",
            f"the environment no longer has the pinned {some(drift)}, as after a reinstall: installing again",
        )
    for note in found.package.notes:
        events.once("note", note)


def _has_package_files(session: Session, record: Record) -> bool:
    return all(
        session.store.objects.holds(change.file) for change in record.package_changes.values() if change.file
    )


def _make(session: Session, found: Survey, options: Options, started: float) -> _Made:
    """Stores a build of the checkout, compiling the targets that no stored build has."""
    project, overlay = session.project, Overlay(session.project.work)
    if options.clean:
        overlay.clear()
    frozen = overlay.sync(project.checkout, found.snapshot, session.events)
    if frozen != found.snapshot:
        found = survey(
            session, list(options.targets), found.scan._replace(snapshot=frozen), forced=options.forced
        )
    changes = recording.store_package(session, found)
    if options.install:
        session.installer(overwrite=options.overwrite).check(changes, by_content=not found.package.baseline)

    with ThreadPoolExecutor(1) as background:
        # The patch and the slow import are ready by the time the compiler is.
        patch = background.submit(recording.source_patch, session, found)
        background.submit(importlib.import_module, "structlog")
        try:
            found, built, timeline = _build(session, found, options)
        except BuildkitError as error:
            if session.events.transcript:
                error.details["log"] = recording.store_failure(session)
            raise
    targets = found.stored_targets() | built
    evidence = {name: target.evidence for name, target in built.items()}
    if record := stored_build(session, found, targets):
        return _Made(record, found, evidence, is_new=False)
    record = recording.store_record(
        session, found, targets, changes, patch=patch.result(), timeline=timeline, started=started
    )
    return _Made(record, found, evidence, is_new=True)


def _build(session: Session, found: Survey, options: Options) -> tuple[Survey, dict[str, Target], list[Step]]:
    if found.asked and not found.to_build():
        return found, {}, []
    from buildkit.workflows.build import Builder

    project, objects = session.project, session.store.objects
    if not project.toolchain.ccache:
        session.events.warn(
            "ccache is not installed: a clean build, a branch switch and a new container will compile everything again"
        )
    known = costs.learn(session.store.records, found.to_build())
    builder = Builder(project, found.snapshot, session.digests, session.events, known, recache=options.force)
    if not found.asked:
        found = survey(session, [builder.only_target()], found.scan)
    neighbours = {
        path: objects.path(file.sha256)
        for target in found.stored_targets().values()
        for path, file in target.files.items()
    }
    candidates = builder.build(found.to_build(), neighbours)
    for plan in found.asked:
        if plan.name in candidates:
            report.say_kernels(session, plan, candidates[plan.name])
    return (
        found,
        {name: recording.store_target(session, candidate) for name, candidate in candidates.items()},
        builder.tree.timeline,
    )


def _standing_warnings(session: Session, found: Survey, record: Record) -> list[str]:
    """Says, and returns, the warnings that hold for as long as nothing changes."""
    events = session.events
    said = len(events.texts("warning"))
    for warning in found.package.warnings:
        events.warn(warning)
    if found.stale:
        events.warn(f"{', '.join(found.stale)} is stale: its inputs have changed, and it was not asked for")
    report.warn_of_checkout_copy(session, record)
    return events.texts("warning")[said:]


def _look_again(session: Session, found: Survey, record: Record) -> tuple[Session, Survey] | None:
    """None if something was saved during the build, which is then valid but no longer the latest."""
    time.sleep(_SETTLE_S)
    try:
        later = session.renewed()
        again = survey(later, [plan.name for plan in found.asked])
        later.digests.save()
    except BuildkitError as error:
        reason = error.message
    else:
        current = all(again.planner.is_current(record.targets[plan.name]) for plan in found.asked)
        if current and again.package.digest == record.package_digest:
            report.warn_of_checkout_copy(later, record)
            return later, again
        reason = some(again.changed(later.project.package_dir))
    session.events.warn(
        f"build {record.id} is superseded by a change made while it ran ({reason}): rebuild again"
    )
    return None


def _leave_stamp(stamp: Stamp, session: Session, found: Survey, record: Record, warnings: list[str]) -> None:
    project, known = session.project, session.digests
    if not (session.installer().holds(record) and _has_package_files(session, record)):
        return
    package = f"{project.package_dir}/"
    seen = known.seen | {
        f"{project.checkout}/{path}": signature
        for path, signature in found.scan.signatures.items()
        if path in found.prints.consulted or path.startswith(package) or path.endswith(".gitignore")
    }
    if known.unsettled.isdisjoint(seen):
        result = _report(session, found, record, {}, installed=True)
        result |= {"up_to_date": True, "superseded": False, "warnings": warnings, "repaired": []}
        stamp.leave(seen, (result, report.process_question(session, record)))


def _report(
    session: Session, found: Survey, record: Record, fresh: dict[str, Evidence], *, installed: bool
) -> dict[str, Any]:
    targets = {
        plan.name: report.target_report(
            session, record.targets[plan.name], fresh.get(plan.name), installed=installed
        )
        for plan in found.asked
    }
    return {
        "ok": True,
        "build": record.id,
        "targets": targets,
        "stale": found.stale,
        "package_files": sorted(record.package_changes),
        "choices": {choice.key: choice.value for choice in session.project.choices},
        "work_dir": str(session.project.work.path),
    }

"""Turns the checkout into a stored build, compiling only the targets that no stored build has."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from buildkit.base.errors import BuildkitError
from buildkit.model.record import Evidence, Record, Step, Target
from buildkit.plan import costs
from buildkit.source.overlay import Overlay
from buildkit.workflows import recording, report
from buildkit.workflows.options import Hooks, Options
from buildkit.workflows.session import Session
from buildkit.workflows.survey import Survey, stored_build, survey


class Made(NamedTuple):
    record: Record
    found: Survey
    # Of the targets that were built in this run.
    evidence: dict[str, Evidence]
    is_new: bool


def make(session: Session, found: Survey, options: Options, hooks: Hooks, started: float) -> Made:
    project, overlay = session.project, Overlay(session.project.work)
    if options.clean:
        overlay.clear()
    frozen = overlay.sync(project.checkout, found.snapshot, session.events)
    if frozen != found.snapshot:
        scan = found.scan._replace(snapshot=frozen)
        found = survey(session, list(options.targets), scan, forced=options.forced)
    changes = recording.store_package(session, found)
    if options.install:
        session.installer(overwrite=options.overwrite).check(changes, by_content=not found.package.baseline)

    with ThreadPoolExecutor(1) as background:
        # The patch and the slow import are ready by the time the compiler is.
        patch = background.submit(recording.source_patch, session, found)
        background.submit(importlib.import_module, "structlog")
        try:
            with hooks.building():
                found, built, timeline = _build(session, found, options)
        except BuildkitError as error:
            if session.events.transcript:
                error.details["log"] = recording.store_failure(session)
            raise
    targets = found.stored_targets() | built
    evidence = {name: target.evidence for name, target in built.items()}
    if record := stored_build(session, found, targets):
        return Made(record, found, evidence, is_new=False)
    record = recording.store_record(
        session, found, targets, changes, patch=patch.result(), timeline=timeline, started=started
    )
    return Made(record, found, evidence, is_new=True)


def _build(session: Session, found: Survey, options: Options) -> tuple[Survey, dict[str, Target], list[Step]]:
    if found.asked and not found.to_build():
        return found, {}, []
    from buildkit.workflows.build import Builder

    project, events = session.project, session.events
    if not project.toolchain.ccache:
        events.warn(
            "ccache is not installed: --clean, a new container and older sources will all compile again"
        )
    known = costs.learn(session.store.records, found.to_build())
    builder = Builder(
        project,
        found.snapshot,
        session.digests,
        events,
        known,
        recache=options.force,
        plain_sources=session.confirmations.plain_sources(),
    )
    if not found.asked:
        found = survey(session, [builder.only_target()], found.scan)
    neighbours = {
        path: session.store.objects.path(file.sha256)
        for target in found.stored_targets().values()
        for path, file in target.files.items()
    }
    candidates = builder.build(found.to_build(), neighbours)
    for plan in found.asked:
        if plan.name in candidates:
            report.say_kernels(session, plan, candidates[plan.name])
    built = {name: recording.store_target(session, candidate) for name, candidate in candidates.items()}
    return found, built, builder.tree.timeline

"""Turns the checkout into a stored build, compiling only the targets that no stored build has."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from buildkit.base.errors import BuildkitError, some
from buildkit.builds import installed
from buildkit.model import costs
from buildkit.model.record import Evidence, Record, Target, TimelineStep
from buildkit.project.fingerprints import Fingerprints
from buildkit.rebuild import storing
from buildkit.rebuild.options import Hooks, RebuildOptions
from buildkit.rebuild.plan import Plan, plan_rebuild, stored_build
from buildkit.session import Session
from buildkit.source import left_out
from buildkit.source.overlay import Overlay


class Made(NamedTuple):
    record: Record
    found: Plan
    # Of the targets that were built in this run.
    evidence: dict[str, Evidence]
    is_new: bool


def make(session: Session, found: Plan, options: RebuildOptions, hooks: Hooks, started: float) -> Made:
    """A build that looks for a file which the scan left out is given that file, and starts over."""
    project, events, overlay = session.project, session.events, Overlay(session.project.work)
    if options.clean:
        overlay.clear()
    while True:
        frozen = overlay.sync(project.checkout, found.snapshot, events)
        if frozen != found.snapshot:
            found = plan_rebuild(
                session, list(options.targets), found.scan._replace(snapshot=frozen), forced=options.forced
            )
        fingerprints, logged = Fingerprints(project, frozen, session.digests), len(events.transcript)
        try:
            return _make(session, found, fingerprints, options, hooks, started)
        except BuildkitError as error:
            wanted = fingerprints.missed | left_out.named_in(events.transcript[logged:], project, frozen)
            if not (new := sorted(wanted - set(session.store.looked_for()))):
                hooks.failed(fingerprints.consulted)
                storing.store_failure(session, error)
                raise
        events.say("copying", f"{some(new)}: ignored or bulky, but the build looks for it")
        session.store.note_looked_for(new)
        found = plan_rebuild(session, list(options.targets), forced=options.forced)


def _make(
    session: Session,
    found: Plan,
    fingerprints: Fingerprints,
    options: RebuildOptions,
    hooks: Hooks,
    started: float,
) -> Made:
    changes = storing.store_package(session, found)
    if options.install:
        session.installer(overwrite=options.overwrite).check(changes, by_content=not found.package.baseline)

    with storing.source_patch(session, found) as make_patch, ThreadPoolExecutor(1) as background:
        # The patch and the slow import are ready by the time the compiler is.
        patch = background.submit(make_patch)
        background.submit(importlib.import_module, "structlog")
        with hooks.building():
            found, built, timeline = _build(session, found, fingerprints, options)
    targets = found.stored_targets() | built
    evidence = {name: target.evidence for name, target in built.items()}
    if record := stored_build(session, found, targets):
        return Made(record, found, evidence, is_new=False)
    record = storing.store_record(session, found, targets, changes, timeline=timeline, started=started)
    storing.store_patch(session, record, patch.result)
    return Made(record, found, evidence, is_new=True)


def _build(
    session: Session, found: Plan, fingerprints: Fingerprints, options: RebuildOptions
) -> tuple[Plan, dict[str, Target], list[TimelineStep]]:
    if found.asked and not found.to_build():
        return found, {}, []
    from buildkit.rebuild.check import Builder

    project, events = session.project, session.events
    if not project.toolchain.ccache:
        events.warn(
            "ccache is not installed: --clean, a new container and older sources will all compile again"
        )
    known = costs.learn(session.store.records, found.to_build())
    builder = Builder(
        project,
        fingerprints,
        session.digests,
        events,
        known,
        recache=options.force,
        plain_sources=session.confirmations.plain_sources(),
    )
    if not found.asked:
        found = plan_rebuild(session, [builder.only_target()], found.scan)
    neighbours = {
        path: session.store.objects.path(file.sha256)
        for target in found.stored_targets().values()
        for path, file in target.files.items()
    }
    candidates = builder.build(found.to_build(), neighbours)
    for plan in found.asked:
        if plan.name in candidates:
            installed.say_kernels(session, plan, candidates[plan.name])
    built = {name: storing.store_target(session, candidate) for name, candidate in candidates.items()}
    return found, built, builder.tree.timeline

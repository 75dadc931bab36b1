"""Writes a build to the store: its files, record, source patch and logs."""

import contextlib
import io
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path

from buildkit.base import files, secrets
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.builds import sources
from buildkit.model.inputs import Input
from buildkit.model.record import PackageChange, Record, Target
from buildkit.model.surroundings import Surroundings
from buildkit.project import environment
from buildkit.rebuild import options
from buildkit.rebuild.check import Checked
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.plan import Plan, stored_build
from buildkit.session import Session
from buildkit.source import patch
from buildkit.source.overlay import Overlay
from buildkit.store.builds import EVENTS, LOG, PATCH

FAILED_LOG = "failed.log"


def package_files(session: Session, plan: Plan) -> dict[str, PackageChange]:
    """Those that differ from the baseline, taken from the overlay."""
    overlay, project, changes = Overlay(session.project.work), session.project, {}
    for path, (digest, before) in plan.package.changes.items():
        source = plan.package.source_of(path, project)
        mode = files.readers_of([project.checkout / source])
        changes[path] = PackageChange(
            session.store.objects.add(overlay.path(source), mode) if digest else None, before
        )
    return changes


def target(session: Session, checked: Checked) -> Target:
    objects, built = session.store.objects, checked.built
    assert all(unit.method != "draft" for unit in built.compiles), "a draft is never stored"
    return Target(
        files={path: objects.add(file) for path, file in built.files.items()},
        libraries=checked.libraries,
        outside=objects.add_inputs(built.inputs, outside=True),
        inputs=objects.add_inputs(built.inputs, outside=False),
        evidence=checked.evidence,
    )


def files_of(session: Session, targets: Mapping[str, Target]) -> dict[str, Path]:
    """Where the store has them, by their paths in the package."""
    stored = session.store.objects.path
    return {path: stored(file.sha256) for each in targets.values() for path, file in each.files.items()}


def source_patch(session: Session, plan: Plan, read: Iterable[Input]) -> patch.Patch | None:
    """`read` are the inputs of the build's targets. None without git."""
    if not (plan.scan.repository and plan.baseline):
        return None
    used = sources.used(session.project, read, plan.package.changes)
    return patch.make(session.project, plan.scan.repository, plan.baseline, plan.snapshot, used)


def record(
    run: Rebuilding,
    plan: Plan,
    built: dict[str, Target],
    changes: dict[str, PackageChange],
) -> Record:
    """A build that has come out as a stored one keeps that one's id."""
    session, project, targets = run.session, run.session.project, plan.stored_targets() | built
    if same := stored_build(session, plan, targets):
        return same

    def numbered(build: int) -> Record:
        return Record(
            id=build,
            created=time.time(),
            preset=project.preset_name,
            archs=project.archs,
            accelerate=project.config.accelerate,
            python=project.python.executable,
            package=project.package,
            head=plan.head,
            baseline=plan.package.baseline,
            targets=targets,
            package_changes=changes,
            package_digest=plan.package.digest,
            editable=project.editable,
            changed=plan.changed(project),
            built=plan.to_build(),
            stale=plan.stale,
            timeline=run.timeline.steps,
            seconds=round(time.time() - run.timeline.started, 2),
            made_for=Surroundings.of(project),
            variables={
                name: secrets.shown(name, text)
                for name, text in environment.only(
                    project.build_env, project.preset.environment.inputs
                ).items()
            },
            is_whole=options.follows_the_project(run, plan),
            values={
                name: secrets.shown(name, text)
                for name, text in (project.defined | project.constants).items()
            },
        )

    added = session.store.add(numbered)
    with session.events.optional(f"build {added.id} has no source patch"):
        if made := source_patch(session, plan, sources.read_by(session.store, targets)):
            files.write(session.store.build_folder(added.id) / PATCH, made.content, mode=made.mode)
    return added


@contextlib.contextmanager
def logs(session: Session) -> Iterator[None]:
    """What was said in the block goes with the build that it stored. If it fails before that, it goes to failed.log."""
    store, events = session.store, session.events
    try:
        yield
    except BuildkitError as error:
        if events.transcript and not store.added:
            with events.optional("the log was not kept"):
                files.write(path := store.folder / FAILED_LOG, _transcript(events))
                error.details["log"] = str(path)
        raise
    finally:
        for build in store.added:
            with events.optional(f"build {build} has no log"):
                files.write(store.build_folder(build) / LOG, _transcript(events))
                files.write(store.build_folder(build) / EVENTS, _event_log(events, build))


def _transcript(events: Events) -> str:
    return "".join(f"{line}\n" for line in events.transcript)


def _event_log(events: Events, build: int) -> str:
    import structlog

    stream = io.StringIO()
    renderer = structlog.processors.JSONRenderer()
    log = structlog.wrap_logger(
        structlog.WriteLogger(stream), [structlog.processors.add_log_level, renderer], build=build
    )
    for event in events.history:
        timestamp = datetime.fromtimestamp(event.time, timezone.utc).isoformat()
        write = log.warning if event.label == "warning" else log.info
        write(event.label or "output", message=event.text, timestamp=timestamp, **event.fields)
    return stream.getvalue()

"""Writes a build to the store: its files, record, source patch and logs."""

import contextlib
import io
import time
from collections.abc import Callable
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from buildkit.base import files
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.model.record import PackageChange, Record, Target, TimelineStep
from buildkit.rebuild.plan import Plan
from buildkit.session import Session
from buildkit.source import patch
from buildkit.source.overlay import Overlay
from buildkit.store.builds import EVENTS, LOG, PATCH

if TYPE_CHECKING:
    from buildkit.rebuild.check import Candidate

FAILED_LOG = "failed.log"


def store_package(session: Session, found: Plan) -> dict[str, PackageChange]:
    """From the overlay, which holds still."""
    overlay, folder = Overlay(session.project.work), session.project.package_dir
    return {
        path: PackageChange(
            session.store.objects.add(overlay.path(f"{folder}/{path}")) if digest else None, before
        )
        for path, (digest, before) in found.package.changes.items()
    }


def store_target(session: Session, candidate: "Candidate") -> Target:
    objects = session.store.objects
    return Target(
        files={path: objects.add(file) for path, file in candidate.files.items()},
        libraries=candidate.libraries,
        outside=objects.add_inputs(candidate.inputs.part(outside=True)),
        inputs=objects.add_inputs(candidate.inputs.part(outside=False)),
        evidence=candidate.evidence,
    )


def source_patch(
    session: Session, found: Plan
) -> contextlib.AbstractContextManager[Callable[[], bytes | None]]:
    if not (found.scan.repository and found.baseline):
        return contextlib.nullcontext(lambda: None)
    return patch.prepared(session.project, found.scan.repository, found.baseline, found.snapshot)


def store_patch(session: Session, record: Record, make: Callable[[], bytes | None]) -> None:
    with session.events.optional(f"build {record.id} has no source patch"):
        if (content := make()) is not None:
            files.write(session.store.build_folder(record.id) / PATCH, content)


def store_record(
    session: Session,
    found: Plan,
    targets: dict[str, Target],
    changes: dict[str, PackageChange],
    *,
    timeline: list[TimelineStep],
    started: float,
) -> Record:
    project = session.project

    def make(build: int) -> Record:
        return Record(
            id=build,
            created=time.time(),
            preset=project.preset_name,
            archs=project.archs,
            accelerate=project.config.accelerate,
            python=project.python.executable,
            package=project.package,
            head=found.head,
            baseline=found.package.baseline,
            targets=targets,
            package_changes=changes,
            package_digest=found.package.digest,
            editable=project.editable,
            changed=found.changed(project.package_dir),
            built=found.to_build(),
            stale=found.stale,
            timeline=timeline,
            seconds=round(time.time() - started, 2),
        )

    return session.store.add(make)


def store_logs(session: Session, record: Record) -> None:
    folder = session.store.build_folder(record.id)
    with session.events.optional(f"build {record.id} has no log"):
        files.write(folder / LOG, _transcript(session.events))
        files.write(folder / EVENTS, _event_log(session.events, record.id))


def store_failure(session: Session, error: BuildkitError) -> None:
    if session.events.transcript:
        with session.events.optional("the log was not kept"):
            files.write(path := session.store.folder / FAILED_LOG, _transcript(session.events))
            error.details["log"] = str(path)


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

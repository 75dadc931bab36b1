"""Writes a build to the store: its files, record, source patch and logs."""

import contextlib
import json
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path

from buildkit.base import files, secrets
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.builds import sources
from buildkit.model.inputs import Input
from buildkit.model.project import Surroundings
from buildkit.model.record import PackageChange, Record, Target
from buildkit.project import environment
from buildkit.rebuild.check import Checked
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.plan import Plan, stored_build
from buildkit.session import Session
from buildkit.source import patch
from buildkit.source.overlay import Overlay
from buildkit.store.builds import EVENTS, LOG, PATCH

_FAILED_LOG = "failed.log"


def package_files(session: Session, plan: Plan) -> dict[str, PackageChange]:
    """Stores the package's files that differ from the baseline, as the overlay has them."""
    overlay, project, changes = Overlay(session.project.work), session.project, {}
    for path, (digest, before) in plan.package.changes.items():
        source = plan.package.source_of(path, project)
        mode = files.readers_of([project.checkout / source])
        file = session.store.objects.add(overlay.path(source), mode) if digest else None
        changes[path] = PackageChange(file, before)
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
    """Where the store has the targets' files, by their paths in the package."""
    stored = session.store.objects.path
    return {path: stored(file.sha256) for each in targets.values() for path, file in each.files.items()}


def draft_files(session: Session, plan: Plan, built: dict[str, Checked], folder: Path) -> dict[str, Path]:
    """Where a draft's files are. Those that cannot be used in place are copied to `folder`."""
    stored = plan.stored_targets()
    outputs = files_of(session, stored)
    compiled = {path: file for each in built.values() for path, file in each.built.files.items()}
    # The store keeps no mode, and the next compile takes the place of these files.
    programs = {path for each in stored.values() for path, file in each.files.items() if file.executable}
    programs -= {path for each in stored.values() for path in each.libraries}
    for number, (path, file) in enumerate(({path: outputs[path] for path in programs} | compiled).items()):
        outputs[path] = Path(shutil.copy(file, folder / f"{number}-{Path(path).name}"))
        if path in programs:
            outputs[path].chmod(0o755)
    return outputs


def source_patch(session: Session, plan: Plan, read: Iterable[Input]) -> patch.Patch | None:
    """The patch from the baseline to the sources of a build with the inputs `read`. None without git."""
    if not (plan.scan.repository and plan.baseline):
        return None
    used = sources.used(session.project, read, plan.package.changes)
    return patch.make(session.project, plan.scan.repository, plan.baseline, plan.snapshot, used)


def record(run: Rebuilding, plan: Plan, built: dict[str, Target], edits: dict[str, PackageChange]) -> Record:
    """Stores the build. One that has come out as a stored one keeps that one's id."""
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
            package_changes=edits,
            package_digest=plan.package.digest,
            editable=project.editable,
            changed=plan.changed(project),
            built=plan.to_build(),
            stale=plan.stale,
            timeline=run.timeline.steps,
            seconds=round(time.time() - run.timeline.started, 2),
            made_for=Surroundings.of(project),
            variables=_masked(environment.only(project.build_env, project.preset.environment.inputs)),
            is_whole=run.follows_the_project(plan),
            values=_masked(project.defined | project.constants),
        )

    added = session.store.add(numbered)
    with session.events.optional(f"build {added.id} has no source patch"):
        if made := source_patch(session, plan, sources.read_by(session.store, targets)):
            files.write(session.store.build_folder(added.id) / PATCH, made.content, mode=made.mode)
    return added


def _masked(values: Mapping[str, str]) -> dict[str, str]:
    return {name: secrets.shown(name, text) for name, text in values.items()}


@contextlib.contextmanager
def logs(session: Session) -> Iterator[None]:
    """Keeps what the block says with the build that it stores, or in failed.log if it fails before that."""
    store, events = session.store, session.events
    try:
        yield
    except BuildkitError as error:
        if events.transcript and not store.added:
            with events.optional("the log was not kept"):
                path = store.folder / _FAILED_LOG
                files.write(path, _lines(events.transcript))
                error.details["log"] = str(path)
        raise
    finally:
        for build in store.added:
            with events.optional(f"build {build} has no log"):
                files.write(store.build_folder(build) / LOG, _lines(events.transcript))
                files.write(store.build_folder(build) / EVENTS, _lines(_event_log(events, build)))


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _event_log(events: Events, build: int) -> Iterator[str]:
    for event in events.history:
        timestamp = datetime.fromtimestamp(event.time, timezone.utc).isoformat()
        kind = {"event": event.label or "output", "level": "warning" if event.label == "warning" else "info"}
        yield json.dumps(
            {"build": build, "message": event.text, "timestamp": timestamp, **event.fields, **kind}
        )

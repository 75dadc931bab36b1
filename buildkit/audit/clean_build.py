"""Builds clean, uncached and unaccelerated in a scratch folder, and compares the code with the pinned build's."""

import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from buildkit.backends.api import NO_CACHES, BuildContext, Built, DownloadFailed
from buildkit.backends.choose import backend_for
from buildkit.base import digests, files
from buildkit.base.errors import Failure, some
from buildkit.binary.compare import Comparison, compare
from buildkit.model.inputs import ACCELERATE, BUILDKIT, describe
from buildkit.model.project import Project, WorkDir
from buildkit.model.record import Record, Target
from buildkit.model.snapshot import Snapshot
from buildkit.project.fingerprints import Fingerprints
from buildkit.rebuild import check
from buildkit.rebuild.plan import Plan, plan_rebuild
from buildkit.session import Session
from buildkit.source.overlay import Overlay
from buildkit.source.scan import LARGEST_DATA, LARGEST_FILE


def unedited(session: Session, pinned: Record, names: list[str]) -> Plan:
    """Plans a rebuild of these targets, and fails unless they still have the inputs of the pinned build."""
    plan = plan_rebuild(session, names, session.scan())
    # How the pinned build was accelerated, and by which buildkit, is the very thing in question.
    changes = [change for target in plan.asked for change in target.changes]
    if changes := [change for change in changes if change.input not in (ACCELERATE, BUILDKIT)]:
        message = f"the checkout is no longer what build {pinned.id} was made from: {some(describe(changes))}"
        raise Failure("edited", message, "Run `buildkit rebuild` first, or undo that change.")
    return plan


def compare_with(session: Session, pinned: Record, names: list[str]) -> dict[str, Comparison]:
    """Compares each target with a clean build of it. `session` must be exclusive, and `pinned` installed."""
    plan, project = unedited(session, pinned, names), _plain(session.project)
    files.remove_tree(project.work.path)
    try:
        snapshot = Overlay(project.work).sync(project.checkout, _everything(session, plan), session.events)
        consulted = plan.fingerprints.consulted & plan.snapshot.files.keys()
        if any(snapshot.files.get(path) != plan.snapshot.files[path] for path in consulted):
            hint = "Run `buildkit rebuild` first."
            raise Failure("edited", "a source was saved while it was being copied", hint)
        unproven, neighbours = [], {path: project.installed_at(path) for path in pinned.outputs()}
        try:
            clean = _build(session, project, snapshot, names, neighbours)
        except DownloadFailed:
            fetched = session.project.work.fetched
            if not fetched.is_dir():
                raise
            shutil.copytree(fetched, project.work.fetched, symlinks=True, dirs_exist_ok=True)
            unproven = [
                "the dependencies could not be fetched afresh, so both builds have the same downloads"
            ]
            clean = _build(session, project, snapshot, names, neighbours)
        compared = {name: _compare(session, pinned.targets[name], clean[name].built) for name in names}
        for result in compared.values():
            result.unproven += unproven
        return compared
    finally:
        files.remove_tree(project.work.path)


def _everything(session: Session, plan: Plan) -> Snapshot:
    """A snapshot with the files that a rebuild leaves out, as far as they are small or tracked."""
    checkout, repository = session.project.checkout, plan.scan.repository
    present = (path for path in plan.snapshot.left_out if os.path.isfile(checkout / path))
    small = (path for path in present if os.path.getsize(checkout / path) <= LARGEST_DATA)
    tracked = repository.tracked()[0] - plan.snapshot.files.keys() if repository else ()
    readable = (path for path in (*small, *tracked) if os.access(checkout / path, os.R_OK))
    wanted = (path for path in readable if os.path.getsize(checkout / path) <= LARGEST_FILE)
    return session.scan(wanted).snapshot


def _build(
    session: Session, project: Project, snapshot: Snapshot, names: list[str], neighbours: dict[str, Path]
) -> dict[str, check.Checked]:
    # With no costs: accelerated compiles say nothing of a plain one's time or memory.
    fingerprints = Fingerprints(project, snapshot, session.digests)
    context = BuildContext(project, fingerprints, session.digests, session.events)
    backend = backend_for(context)
    backend.configure()
    with check.prepared(context, backend, names) as checker:
        backend.build(names)
        return checker.check({name: backend.outputs(name) for name in names}, neighbours)


def _plain(project: Project) -> Project:
    scratch = project.work.path.with_name(f"{project.work.path.name}.audit")
    return replace(
        project,
        work=WorkDir(scratch, scratch / "cache"),
        state_dir=scratch / "state",
        config=replace(project.config, accelerate="off"),
        toolchain=replace(project.toolchain, ccache=None),
        build_env=project.build_env | NO_CACHES,
    )


def _compare(session: Session, pinned: Target, clean: Built) -> Comparison:
    unmatched = sorted(pinned.files.keys() ^ clean.files.keys())
    result = Comparison([f"{path} is in only one of them" for path in unmatched])
    for path in sorted(pinned.files.keys() & clean.files.keys()):
        if path in pinned.libraries:
            installed = session.project.installed_at(path)
            result.add(compare(installed, clean.files[path], ("the pinned build", "the clean build")))
        elif digests.sha256(clean.files[path]) != pinned.files[path].sha256:
            result.differences.append(f"{path} has other contents")
    return result

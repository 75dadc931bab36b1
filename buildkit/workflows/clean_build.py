"""Builds clean, uncached and unaccelerated in a scratch folder, and compares the code with the pinned build's."""

from pathlib import Path

import msgspec

from buildkit.base import digests, files
from buildkit.base.errors import Failure, some
from buildkit.binary.compare import Comparison, compare
from buildkit.driver import cmake_presets
from buildkit.driver.plain_compiles import NO_CACHES
from buildkit.model.project import Project, WorkDir
from buildkit.model.record import Record, Target
from buildkit.plan.costs import Costs
from buildkit.plan.targets import describe
from buildkit.project.fingerprints import ACCELERATE, BUILDKIT
from buildkit.source.overlay import Overlay
from buildkit.workflows.build import Builder, Candidate
from buildkit.workflows.session import Session
from buildkit.workflows.survey import Survey, survey


def unedited(session: Session, pinned: Record, names: list[str]) -> Survey:
    """Fails unless these targets can be built again from what they were made from."""
    found = survey(session, names)
    # How the pinned build was accelerated, and by which buildkit, is the very thing in question.
    changes = [
        change for plan in found.asked for change in plan.changes if change.key not in (ACCELERATE, BUILDKIT)
    ]
    if changes:
        message = f"the checkout is no longer what build {pinned.id} was made from: {some(describe(changes))}"
        raise Failure("edited", message, "Run `buildkit rebuild` first, or undo that change.")
    return found


def compare_with(session: Session, pinned: Record, names: list[str]) -> dict[str, Comparison]:
    """By target. `session` must be exclusive, and `pinned` installed."""
    found, project = unedited(session, pinned, names), _plain(session.project)
    files.remove_tree(project.work.path)
    try:
        snapshot = Overlay(project.work).sync(project.checkout, found.snapshot, session.events)
        if any(snapshot.files.get(path) != found.snapshot.files.get(path) for path in found.prints.consulted):
            raise Failure(
                "edited", "a source was saved while it was being copied", "Run `buildkit rebuild` first."
            )
        # Accelerated compiles say nothing of a plain one's time or memory.
        builder = Builder(project, snapshot, session.digests, session.events, Costs())
        neighbours = {path: project.installed / path for path in pinned.outputs()}
        clean = builder.build(names, neighbours)
        return {name: _compare(session, pinned.targets[name], clean[name]) for name in names}
    finally:
        files.remove_tree(project.work.path)


def _plain(project: Project) -> Project:
    replace = msgspec.structs.replace
    scratch = project.work.path.with_name(f"{project.work.path.name}.audit")
    return replace(
        project,
        work=WorkDir(scratch, scratch / "cache"),
        state_dir=scratch / "state",
        config=replace(project.config, accelerate="off"),
        toolchain=replace(project.toolchain, ccache=None),
        cache_variables=cmake_presets.fetched_sources(project) | project.cache_variables,
        build_env=project.build_env | NO_CACHES,
    )


def _compare(session: Session, pinned: Target, clean: Candidate) -> Comparison:
    result = Comparison(
        [f"{path} is in only one of them" for path in sorted(pinned.files.keys() ^ clean.files.keys())]
    )
    for path in sorted(pinned.files.keys() & clean.files.keys()):
        if path in pinned.libraries:
            installed = Path(session.project.installed, path)
            result.add(compare(installed, clean.files[path], ("the pinned build", "the clean build")))
        elif digests.sha256(clean.files[path]) != pinned.files[path].sha256:
            result.differences.append(f"{path} has other contents")
    return result

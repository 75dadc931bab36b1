"""Builds clean, uncached and unaccelerated in a scratch folder, and compares the code with the pinned build's."""

from pathlib import Path
from typing import Any

import msgspec

from buildkit.base import digests, files, units
from buildkit.base.errors import Failure, UsageError, some
from buildkit.binary import compare
from buildkit.driver import cmake_presets
from buildkit.model.project import Project, WorkDir
from buildkit.model.record import Target
from buildkit.plan.costs import Costs
from buildkit.plan.targets import describe
from buildkit.source.overlay import Overlay
from buildkit.workflows import status
from buildkit.workflows.build import Builder, Candidate
from buildkit.workflows.session import Session
from buildkit.workflows.survey import survey


def audit(session: Session, names: list[str]) -> dict[str, Any]:
    """`session` must be exclusive."""
    pinned = session.pinned()
    if problems := status.environment_problems(session, pinned):
        raise Failure("not-pinned", "; ".join(problems), "Run `buildkit rebuild` first.")
    assert pinned
    if unknown := [name for name in names if name not in pinned.targets]:
        hint = f"It has {', '.join(pinned.targets)}."
        raise UsageError("unknown-target", f"build {pinned.id} has no target {some(unknown)}", hint)
    found = survey(session, names or list(pinned.targets))
    # How the pinned build was accelerated is the very thing in question.
    changes = [change for plan in found.asked for change in plan.changes if change.subject != "accelerate"]
    if changes:
        message = f"the checkout is no longer what build {pinned.id} was made from: {some(describe(changes))}"
        raise Failure("edited", message, "Run `buildkit rebuild` first, or undo that change.")

    names = [plan.name for plan in found.asked]
    project = _plain(session.project)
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
        targets = {name: _compare(session, name, pinned.targets[name], clean[name]) for name in names}
    finally:
        files.remove_tree(project.work.path)

    result = {"ok": True, "build": pinned.id, "targets": targets}
    if differing := [name for name, target in targets.items() if target["differences"]]:
        hint = 'Run `buildkit rebuild --clean --force`; if this fails again, set accelerate = "off" and report it.'
        raise Failure(
            "audit",
            f"{', '.join(differing)} of build {pinned.id} is not what a clean build gives",
            hint,
            **result,
        )
    return result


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
        build_env=project.build_env | {"CCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1"},
    )


def _compare(session: Session, name: str, pinned: Target, clean: Candidate) -> dict[str, Any]:
    differences = [
        f"{path} is in only one of them" for path in sorted(pinned.files.keys() ^ clean.files.keys())
    ]
    unproven: list[str] = []
    functions = kernels = 0
    for path in sorted(pinned.files.keys() & clean.files.keys()):
        if digests.sha256(clean.files[path]) != pinned.files[path].sha256 and path not in pinned.libraries:
            differences.append(f"{path} has other contents")
        elif path in pinned.libraries:
            found = compare.compare(Path(session.project.installed, path), clean.files[path])
            differences += found.differences
            unproven += found.unproven
            functions, kernels = functions + found.functions, kernels + found.kernels
    verdict = "differs" if differences else "unproven" if unproven else "same"
    counts = f"{units.plural(functions, 'host function')} and {units.plural(kernels, 'kernel')}"
    session.events.say("audit", f"{name}: {verdict}  ({counts} compared)")
    for line in [*differences, *unproven][:20]:
        session.events.say("", f"  {line}")
    return {
        "status": verdict,
        "differences": differences,
        "unproven": unproven,
        "functions": functions,
        "kernels": kernels,
    }

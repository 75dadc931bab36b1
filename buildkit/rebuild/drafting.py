"""One draft: a rebuild's steps up to the check, with every shortcut. Nothing of it is stored or installed."""

import shutil
import time
from pathlib import Path
from typing import NamedTuple

from buildkit.base import units
from buildkit.binary import kernels
from buildkit.binary.kernels import KernelChange
from buildkit.model.record import Record, Target
from buildkit.rebuild import pipeline, report, sharing, start_over, storing
from buildkit.rebuild.check import Checked
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.plan import Plan, whole_stored_build
from buildkit.session import Session
from buildkit.source.overlay import Overlay
from buildkit.source.scan import Scan


class Draft(NamedTuple):
    plan: Plan
    # The targets that were compiled, and those that a stored build has as they are.
    built: dict[str, Checked]
    stored: dict[str, Target]
    # By their paths in the package: the targets' files, and the edited ones. None stands for a deleted file.
    outputs: dict[str, Path]
    package_files: dict[str, Path | None]
    # Whether the checkout gives just what the environment holds.
    is_pinned: bool = False

    def targets(self) -> dict[str, Target | Checked]:
        return {**self.stored, **self.built}

    def libraries(self) -> list[str]:
        return [path for target in self.targets().values() for path in target.libraries]


def draft(run: Rebuilding, folder: Path) -> Draft:
    """The files that it compiles are copied to `folder`, where they outlast the lock on the work dir."""
    return start_over.until_done(run, lambda scan: _steps(run, scan, folder))


def _steps(run: Rebuilding, scan: Scan, folder: Path) -> Draft:
    session, project = run.session, run.session.project
    plan = pipeline.plan_for(run, scan)
    record = whole_stored_build(session, plan)
    is_pinned = record is not None and session.installer().holds(record)
    run.hooks.planned(session, plan, idle=is_pinned)
    if not is_pinned:
        report.say_plan(session, plan)

    built: dict[str, Checked] = {}
    pipeline.sync(run, scan)
    if plan.to_build() or not plan.asked:
        sharing.start(run.session, will_install=run.options.install)
        plan, built = pipeline.build(run, plan)
        sharing.say_where(run.session)

    stored, overlay = plan.stored_targets(), Overlay(project.work)
    edited = {
        path: overlay.path(plan.package.source_of(path, project)) if digest else None
        for path, (digest, _) in plan.package.changes.items()
    }
    for name in plan.stale:
        session.events.warn(f"{name} is stale: its inputs have changed, and it was not asked for")
    return Draft(plan, built, stored, _outputs(session, built, stored, folder), edited, is_pinned)


def _outputs(
    session: Session, built: dict[str, Checked], stored: dict[str, Target], folder: Path
) -> dict[str, Path]:
    outputs = storing.files_of(session, stored)
    compiled = {path: file for each in built.values() for path, file in each.built.files.items()}
    # The store keeps no mode, and the next compile takes the place of these files.
    programs = {path for each in stored.values() for path, file in each.files.items() if file.executable}
    programs -= {path for each in stored.values() for path in each.libraries}
    for number, (path, file) in enumerate(({path: outputs[path] for path in programs} | compiled).items()):
        outputs[path] = Path(shutil.copy(file, folder / f"{number}-{Path(path).name}"))
        if path in programs:
            outputs[path].chmod(0o755)
    return outputs


def changed_kernels(run: Rebuilding, made: Draft, baseline: Record | None) -> dict[str, list[KernelChange]]:
    """Says how the kernels of each target differ from the baseline's, or else from its last build's."""
    session, found = run.session, {}
    for target in made.plan.asked:
        name = target.name
        before = report.stored_kernels(session, baseline.targets.get(name) if baseline else target.previous)
        if checked := made.built.get(name):
            after, edited = checked.kernels, report.edited_kernel_sources(target, checked)
        else:
            after, edited = report.stored_kernels(session, made.stored[name]), []
        for label, text in kernels.describe(before, after, edited):
            session.events.say(label, text)
        found[name] = kernels.diff(before, after)
    return found


def say_done(run: Rebuilding) -> None:
    took = units.duration(time.time() - run.timeline.started)
    run.session.events.say("", f"drafted in {took}; nothing was installed")

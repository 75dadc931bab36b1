"""One rebuild: snapshot, plan, sync, build, check, record, install.

The *overlay* is the copy of the checkout on local disk, which is what gets built. A *record* is a
stored build, and the *pin* says which of them the service's environment holds. `drafting.py` takes the
same steps up to the check.
"""

import functools
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.api import Built, Timeline
from buildkit.backends.choose import backend_for
from buildkit.base import units
from buildkit.base.events import Events
from buildkit.binary import kernels
from buildkit.binary.kernels import KernelChange
from buildkit.builds import switch
from buildkit.cluster import compiles
from buildkit.model.record import Record, Target
from buildkit.project.resolve import Request
from buildkit.rebuild import check, installation, options, report, storage
from buildkit.rebuild.check import Checked
from buildkit.rebuild.options import (
    Hooks,
    Rebuilding,
    RebuildOptions,
    StartOver,
    if_files_are_left_out,
    other_targets,
    until_done,
)
from buildkit.rebuild.plan import Plan, after_build, plan_rebuild, whole_stored_build
from buildkit.rebuild.report import RebuildReport
from buildkit.rebuild.stamp import Stamp
from buildkit.session import Session, exclusive
from buildkit.source.overlay import Overlay
from buildkit.source.scan import Scan
from buildkit.store.builds import check_name


class _Installed(NamedTuple):
    record: Record
    report: RebuildReport
    was_built: bool


def rebuild(
    request: Request,
    options: RebuildOptions,
    events: Events,
    *,
    stamp: Stamp | None = None,
    hooks: Hooks | None = None,
) -> RebuildReport:
    """If the next run would have nothing to do, this leaves the `stamp`, which lets that run skip all of this.

    Through the `hooks`, `watch` sees the plan and can cancel the build.
    """
    timeline = Timeline()
    if options.name is not None:
        check_name(options.name)
    # Resolves the config, takes the locks, and puts right what an interrupted run left.
    with exclusive(request, events) as session, storage.logs(session):
        run = Rebuilding(session, options, hooks or Hooks(), timeline, stamp)
        if options.clean:
            Overlay(session.project.work).clear()
        # Snapshot: the digest of each file in the checkout. Then the steps, until none has to start over.
        done = until_done(run, functools.partial(_steps, run))
        # The user may have saved a file while it compiled.
        names = list(done.report.targets)
        is_superseded = done.was_built and not installation.stamp_if_current(run, done.record, names)
        report.say_done(run, done.report)
    return report.completed(done.report, events, is_superseded=is_superseded)


def _steps(run: Rebuilding, scan: Scan) -> _Installed:
    session, options = run.session, run.options

    # Plan: for each target, is there a stored build of exactly these inputs?
    plan = plan_for(run, scan)
    record = whole_stored_build(session, plan)
    is_idle = record is not None and (not options.install or switch.holds(session, record))
    run.hooks.planned(session, plan, idle=is_idle)
    if not is_idle:
        report.say_plan(session, plan)

    built: dict[str, Target] = {}
    tally = None
    if record is None:
        compiles.start(run.session, will_install=run.options.install)

        # Sync: from here on the overlay holds still, whatever is saved.
        sync(run, scan)

        # Edited Python files are installed too. What would stop that is found before the compile.
        package_files = storage.package_files(session, plan)
        installation.refuse_early(run, plan, package_files)

        # Build and check. With no target named yet, a configure tells which there are.
        if plan.to_build() or not plan.asked:
            plan, checked = build(run, plan)
            report.say_kernels(session, plan, checked)
            built = {name: storage.target(session, each) for name, each in checked.items()}
            package_files = storage.package_files(session, plan)
            tally = compiles.say_where(run.session)

        # Record: from here on it survives a failed install.
        record = storage.record(run, plan, built, package_files)

    # With --against: are its results still right, and is it faster?
    replay = options.judge(session, record) if options.judge else None

    # Install: all of the files or none, and then the pin. So does each node of a cluster.
    changed = installation.install(run, plan, record)
    if is_idle:
        installation.leave_stamp(run, session, plan, record)
    done = report.of_run(run, plan, record, built, changed, is_idle=is_idle, replay=replay, tally=tally)
    return _Installed(record, done, bool(built))


def plan_for(run: Rebuilding, scan: Scan, only: Sequence[str] = ()) -> Plan:
    """`only` are all the targets that the project has, if the user has left the choice to it."""
    plan = plan_rebuild(
        run.session, only or run.options.targets, scan, forced=run.options.forced, only=bool(only)
    )
    if plan.asked and not plan.to_build():
        _require_values_read(run, plan, ())
    return plan


def _require_values_read(run: Rebuilding, plan: Plan, built: Iterable[Built]) -> None:
    if plan.snapshot.replaced:
        stored = (report.inputs_of(run.session, target) for target in plan.stored_targets().values())
        check.require_values_read(plan.snapshot, [*stored, *(each.inputs.digests for each in built)])


def sync(run: Rebuilding, scan: Scan) -> None:
    project = run.session.project
    copied = Overlay(project.work).sync(project.checkout, scan.snapshot, run.session.events)
    if copied != scan.snapshot:
        raise StartOver(scan._replace(snapshot=copied))


def build(run: Rebuilding, plan: Plan) -> tuple[Plan, dict[str, Checked]]:
    """Also returns the plan, with what the build has told of the project's targets and files."""
    context = run.build_context(plan)
    backend = backend_for(context)
    with run.hooks.building(), if_files_are_left_out(run, context.fingerprints):
        backend.configure()
        if targets := other_targets(run, plan, backend):
            plan = plan_for(run, plan.scan, targets)
            report.say_plan(run.session, plan)
        names = plan.to_build()

        # Wrong archs are refused before the compile, and torch is imported during it.
        with check.prepared(context, backend, names, load=run.options.load) as checker:
            # hipify, then each compile through the shim (ccache, then the fastest safe method), then the link.
            backend.build(names)
            outputs = {name: backend.outputs(name) for name in names}
            _require_values_read(run, plan, outputs.values())
            check.require_values_compiled(run.session.project, plan.snapshot, backend, outputs)
            # Check: the archs in each binary, and an import in the service's Python.
            checked = checker.check(outputs, storage.files_of(run.session, plan.stored_targets()))
    if run.options.draft:
        run.hooks.read_unrecorded(context.fingerprints.consulted)
    return after_build(run.session, plan, outputs.values()), checked


# MERGED One draft: a rebuild's steps up to the check, with every shortcut. Nothing of it is stored or installed.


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
    return options.until_done(run, lambda scan: _draft_steps(run, scan, folder))


def _draft_steps(run: Rebuilding, scan: Scan, folder: Path) -> Draft:
    session, project = run.session, run.session.project
    plan = plan_for(run, scan)
    record = whole_stored_build(session, plan)
    is_pinned = record is not None and session.installer().holds(record)
    run.hooks.planned(session, plan, idle=is_pinned)
    if not is_pinned:
        report.say_plan(session, plan)

    built: dict[str, Checked] = {}
    sync(run, scan)
    if plan.to_build() or not plan.asked:
        compiles.start(run.session, will_install=run.options.install)
        plan, built = build(run, plan)
        compiles.say_where(run.session)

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
    outputs = storage.files_of(session, stored)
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


def say_drafted(run: Rebuilding) -> None:
    took = units.duration(time.time() - run.timeline.started)
    run.session.events.say("", f"drafted in {took}; nothing was installed")

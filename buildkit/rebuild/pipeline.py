"""One rebuild: snapshot, plan, sync, build, check, record, install. A draft stops after the check.

The *overlay* is the copy of the checkout on local disk, which is what gets built. A *record* is a
stored build, and the *pin* says which of them the service's environment holds.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from buildkit.backends.api import Backend, BuildContext, Timeline
from buildkit.backends.choose import backend_for
from buildkit.base import elf
from buildkit.base.events import Events
from buildkit.builds import switch
from buildkit.cluster import compiles
from buildkit.model.record import Compile, Target
from buildkit.project.resolve import Request
from buildkit.rebuild import check, installation, report, storage
from buildkit.rebuild.check import Checked
from buildkit.rebuild.options import Hooks, Rebuilding, RebuildOptions, StartOver
from buildkit.rebuild.plan import Plan, after_build, plan_rebuild, whole_stored_build
from buildkit.rebuild.report import RebuildReport
from buildkit.rebuild.stamp import Stamp
from buildkit.session import exclusive
from buildkit.shim.receipt import Part
from buildkit.source.overlay import Overlay
from buildkit.source.scan import Scan
from buildkit.store.builds import check_name


def rebuild(
    request: Request,
    options: RebuildOptions,
    events: Events,
    *,
    stamp: Stamp | None = None,
    hooks: Hooks | None = None,
) -> RebuildReport:
    """Builds the checkout and installs it.

    It leaves the `stamp` if the next run would be idle. Through the `hooks`, `watch` can cancel the build.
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
        done = run.until_done(lambda scan: _rebuild_steps(run, scan))
        report.say_done(run, done)
    return replace(done, warnings=events.texts("warning"), repaired=events.texts("repaired"))


def _rebuild_steps(run: Rebuilding, scan: Scan) -> RebuildReport:
    session, options = run.session, run.options

    # Plan: for each target, is there a stored build of exactly these inputs?
    plan = _plan(run, scan)
    if options.install or options.is_for_a_command:
        check.require_values_installable(session, plan)
    record = whole_stored_build(session, plan)
    is_idle = record is not None and (not options.install or switch.holds(session, record))
    run.hooks.planned(session, plan, idle=is_idle)
    if not is_idle:
        report.say_plan(session, plan)

    built: dict[str, Target] = {}
    tally = None
    if record is None:
        compiles.start(session, will_install=options.install)

        # Sync: from here on the overlay holds still, whatever is saved.
        _sync(run, scan)

        # Edited Python files are installed too. What would stop that is found before the compile.
        package_files = storage.package_files(session, plan)
        if options.install:
            installer = session.installer(overwrite=options.overwrite)
            installer.check(package_files, by_content=not plan.package.baseline)

        # Build and check. With no target named yet, a configure tells which there are.
        if plan.needs_backend():
            plan, checked = _build(run, plan)
            report.say_kernels(session, plan, checked)
            built = {name: storage.target(session, each) for name, each in checked.items()}
            package_files = storage.package_files(session, plan)
            tally = compiles.say_where(session)

        # Record: from here on it survives a failed install.
        record = storage.record(run, plan, built, package_files)

    # With --against: are its results still right, and is it faster?
    replay = options.judge(session, record) if options.judge else None

    # Install: all of the files or none, and then the pin. So does each node of a cluster.
    changed = installation.install(run, plan, record)
    if is_idle:
        installation.leave_stamp(run, session, plan, record)
    done = report.of_run(run, plan, record, built, is_idle=is_idle)

    # The user may have saved a file while it compiled.
    superseded = bool(built) and not installation.stamp_if_current(run, record, plan.names())
    return replace(done, installed_files=changed, superseded=superseded, replay=replay, cluster=tally)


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

    def parts(self) -> list[Part]:
        return [part for checked in self.built.values() for part in checked.built.parts]

    def left_out(self) -> set[str]:
        """The symbols of the kernel instances that it holds only as empty kernels."""
        return {symbol for part in self.parts() for symbol in part.left_out}


def draft(run: Rebuilding, folder: Path) -> Draft:
    """Makes a draft. What it compiles is copied to `folder`, where it outlasts the lock on the work dir."""
    return run.until_done(lambda scan: _draft_steps(run, scan, folder))


def _draft_steps(run: Rebuilding, scan: Scan, folder: Path) -> Draft:
    session, project = run.session, run.session.project
    plan, is_pinned = _plan_draft(run, scan)
    built: dict[str, Checked] = {}
    if plan.needs_backend():
        compiles.start(session, will_install=run.options.install)
        plan, built = _build(run, plan)
        compiles.say_where(session)

    edited: dict[str, Path | None] = {}
    for path, (digest, _) in plan.package.changes.items():
        edited[path] = Overlay(project.work).path(plan.package.source_of(path, project)) if digest else None
    for name in plan.stale:
        session.events.warn(f"{name} is stale: its inputs have changed, and it was not asked for")
    outputs = storage.draft_files(session, plan, built, folder)
    return Draft(plan, built, plan.stored_targets(), outputs, edited, is_pinned)


class DeviceDraft(NamedTuple):
    """A draft that is only read. By target: the files with its device code, and what was compiled for them."""

    files: dict[str, list[Path]]
    compiles: dict[str, list[Compile]]
    parts: list[Part]


def device_draft(run: Rebuilding, is_wanted: Callable[[list[Path]], bool]) -> DeviceDraft:
    """Drafts the device code of each source that was edited, or whose present objects `is_wanted` takes."""
    return run.until_done(lambda scan: _device_steps(run, scan, is_wanted))


def _device_steps(run: Rebuilding, scan: Scan, is_wanted: Callable[[list[Path]], bool]) -> DeviceDraft:
    plan, draft = _plan_draft(run, scan)[0], DeviceDraft({}, {}, [])
    if plan.needs_backend():
        with _configured(run, plan) as (plan, context, backend):
            edited = plan.changed(run.session.project)
            for name in plan.to_build():
                objects = backend.device_objects(name)
                if not objects:  # The project's own script has compiled them all.
                    backend.build([name])
                    built = backend.outputs(name)
                    draft.compiles[name] = built.compiles
                    draft.files[name] = list(filter(elf.is_library, built.files.values()))
                    continue
                sources = [source for source in objects if source in edited or is_wanted(objects[source])]
                draft.compiles[name], parts = backend.build_objects(name, sources)
                draft.files[name] = [path for source in sources for path in objects[source]]
                draft.parts.extend(parts)
            run.hooks.read_unrecorded(context.fingerprints.consulted)
    for name, target in plan.stored_targets().items():
        if name in plan.names():
            stored = storage.files_of(run.session, {name: target})
            draft.files[name] = [stored[path] for path in target.libraries]
    return draft


def compile_ahead(run: Rebuilding) -> None:
    """Leaves in the work dir the objects that a rebuild would make now. Nothing is checked or stored."""

    def steps(scan: Scan) -> None:
        plan = _plan_draft(run, scan)[0]
        if plan.to_build():
            with _configured(run, plan) as (plan, _, backend):
                backend.build(plan.to_build())

    run.until_done(steps)


def _plan_draft(run: Rebuilding, scan: Scan) -> tuple[Plan, bool]:
    """Plans and syncs. Also returns whether the checkout gives just what the environment holds."""
    session, plan = run.session, _plan(run, scan)
    record = whole_stored_build(session, plan)
    is_pinned = record is not None and session.installer().holds(record)
    run.hooks.planned(session, plan, idle=is_pinned)
    if not is_pinned:
        report.say_plan(session, plan)
    _sync(run, scan)
    return plan, is_pinned


def _plan(run: Rebuilding, scan: Scan, only: Sequence[str] = ()) -> Plan:
    """Plans the targets that were asked for, or `only` these if they are all that the project has."""
    names = only or run.options.targets
    plan = plan_rebuild(run.session, names, scan, forced=run.options.forced, only=bool(only))
    if not plan.needs_backend():
        check.require_values_read(run.session, plan)
    return plan


def _sync(run: Rebuilding, scan: Scan) -> None:
    project = run.session.project
    copied = Overlay(project.work).sync(project.checkout, scan.snapshot, run.session.events)
    if copied != scan.snapshot:
        raise StartOver(scan._replace(snapshot=copied))


@contextlib.contextmanager
def _configured(run: Rebuilding, plan: Plan) -> Iterator[tuple[Plan, BuildContext, Backend]]:
    """Gives a backend that is ready to compile, and the plan with the targets that its configure has told of."""
    context = run.build_context(plan)
    backend = backend_for(context)
    with run.hooks.building(), run.adding_left_out_files(context.fingerprints):
        backend.configure()
        if targets := run.other_targets(plan, backend):
            plan = _plan(run, plan.scan, targets)
            report.say_plan(run.session, plan)
        yield plan, context, backend


def _build(run: Rebuilding, plan: Plan) -> tuple[Plan, dict[str, Checked]]:
    """Builds and checks. The plan comes back with what that has told of the project's targets and files."""
    with _configured(run, plan) as (plan, context, backend):
        names = plan.to_build()

        # Wrong archs are refused before the compile, and torch is imported during it.
        with check.prepared(context, backend, names, load=run.options.load) as checker:
            # hipify, then each compile through the shim (ccache, then the fastest safe method), then the link.
            backend.build(names)
            outputs = {name: backend.outputs(name) for name in names}
            check.require_values_read(run.session, plan, outputs.values())
            check.require_values_compiled(context, backend, outputs)
            # Check: the archs in each binary, and an import in the service's Python.
            checked = checker.check(outputs, storage.files_of(run.session, plan.stored_targets()))
    if run.options.draft:
        run.hooks.read_unrecorded(context.fingerprints.consulted)
    return after_build(run.session, plan, outputs.values()), checked

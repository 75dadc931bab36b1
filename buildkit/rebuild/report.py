"""The progress lines of a rebuild, and its report."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from buildkit.base.errors import some
from buildkit.binary import kernels
from buildkit.builds import history, installed
from buildkit.cluster import installs
from buildkit.cluster.installs import NodeReport
from buildkit.cluster.messages import Tally
from buildkit.model import inputs
from buildkit.model.draft import InstanceCount
from buildkit.model.kernel import Kernel
from buildkit.model.record import Record, Target
from buildkit.model.replay import Replay
from buildkit.project import remarks
from buildkit.rebuild.check import Checked
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.plan import Plan, TargetPlan
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.shim.receipt import Part


class RebuildReport(Struct, frozen=True):
    build: int
    targets: dict[str, installed.TargetReport]
    stale: list[str]
    package_files: list[str]
    choices: dict[str, str]
    work_dir: str
    up_to_date: bool
    installed_files: list[str] = []
    superseded: bool = False
    warnings: list[str] = []
    repaired: list[str] = []
    replay: Replay | None = None
    nodes: list[NodeReport] = []
    cluster: Tally | None = None
    # Of the command of `watch --exec`, if that ran.
    exit_code: int | None = None


def of_run(
    run: Rebuilding, plan: Plan, record: Record, built: Mapping[str, Target], *, is_idle: bool
) -> RebuildReport:
    project, targets, installing = run.session.project, {**record.targets, **built}, run.options.install
    reports = {
        name: installed.target_report(project, targets[name], is_fresh=name in built, is_installed=installing)
        for name in plan.names()
    }
    return RebuildReport(
        build=record.id,
        targets=reports,
        stale=plan.stale,
        package_files=sorted(record.package_changes),
        choices={choice.key: choice.value for choice in project.choices},
        work_dir=str(project.work.path),
        up_to_date=is_idle,
        nodes=installs.report(run.session) if installing else [],
    )


def say_choices(session: Session) -> None:
    project = session.project
    version = {"sdk_root": project.toolchain.sdk_version, "package": project.python.package_version}
    described = []
    for choice in project.choices:
        editable = "editable" if choice.key == "package" and project.editable else None
        remark = ", ".join(filter(None, [version.get(choice.key), editable, choice.origin]))
        described.append(f"{choice.key} {choice.value}" + (f" ({remark})" if remark else ""))
    session.events.once("using", "  ".join(described[:-2]))
    session.events.once("using", "  ".join(described[-2:]))
    if spare := remarks.spare_archs(project, session.digests, session.pinned()):
        session.events.once("note", f"{spare.message}. {spare.fix}")
    # Until something is pinned, any figure that the user has is the wheel's.
    if not session.site.pin and (flags := remarks.wheel_flags(project)):
        session.events.once("note", flags)


def say_plan(session: Session, plan: Plan) -> None:
    """Says what will be built and why. Each line is said once, as a rebuild may start over."""
    events = session.events
    say_choices(session)
    if plan.pinned and (changed := plan.changed(session.project)):
        events.once("changed", some(changed), changed=changed)
    for target in plan.asked:
        if target.reason and not target.reuse:
            events.once("build", f"{target.name}: {target.reason}")
        elif target.reuse and not (plan.pinned and plan.pinned.id == target.reuse[0]):
            events.once("reuse", f"{target.name} of build {target.reuse[0]}, which had the same inputs")
    for note in plan.package.notes:
        events.once("note", note)
    if plan.needs_backend() and not session.project.toolchain.ccache:
        warning = "ccache is not installed: --clean, a new container and older sources will all compile again"
        events.warn(warning)


def say_kernels(
    session: Session, plan: Plan, targets: Mapping[str, Checked | Target], baseline: Record | None = None
) -> dict[str, list[kernels.KernelChange]]:
    """Says and returns how each target's kernels differ from the baseline's, or else from its last build's."""
    found = {}
    for target in (each for each in plan.asked if each.name in targets):
        name, now = target.name, targets[target.name]
        before = _stored_kernels(session, baseline.targets.get(name) if baseline else target.previous)
        if isinstance(now, Checked):
            after, edited = now.kernels, _edited_kernel_sources(target, now)
            if left_out := {symbol for part in now.built.parts for symbol in part.left_out}:
                # The edit may be in an instance that was left out.
                (before, after), edited = kernels.without(left_out, before, after), []
        else:
            after, edited = _stored_kernels(session, now), []
        for label, text in kernels.describe(before, after, edited):
            session.events.say(label, text)
        found[name] = kernels.diff(before, after)
    return found


def say_instances(session: Session, parts: Collection[Part]) -> InstanceCount | None:
    """Says and returns how many kernel instances a draft holds, if it has left any out."""
    left_out = {symbol for part in parts for symbol in part.left_out}
    if not left_out:
        return None
    total = len(left_out.union(*(part.compiled for part in parts)))
    count = InstanceCount(total - len(left_out), total)
    session.events.say(
        "kernels", f"{count.compiled} of {total} instances compiled; `rebuild` compiles the others"
    )
    return count


def _stored_kernels(session: Session, target: Target | None) -> list[Kernel]:
    from buildkit.binary import device

    objects, cache = session.store.objects, Cache(str(session.project.work.cache))
    stored = [target.files[path] for path in target.libraries] if target else []
    paths = (objects.path(file.sha256) for file in stored if objects.holds(file))
    return [kernel for path in paths for kernel in device.read(path, cache).kernels]


def _edited_kernel_sources(target: TargetPlan, now: Checked) -> list[str]:
    """The changed files of the checkout that a compile of device code has read."""
    on_device = sum(1 << number for number, unit in enumerate(now.evidence.compiles) if unit.archs)
    changed, readers = (change.input for change in target.changes), now.built.inputs.readers
    return inputs.checkout_files(each for each in changed if readers.get(each, 0) & on_device)


def say_done(run: Rebuilding, report: RebuildReport) -> None:
    outcome = f"{'pinned' if run.options.install else 'stored'} in {run.took()}"
    run.session.events.say("", f"build {report.build} {'is up to date' if report.up_to_date else outcome}")


def lasting_warnings(session: Session, plan: Plan, record: Record) -> list[str]:
    """The warnings that hold for as long as nothing changes."""
    warnings = [*remarks.unfilled(session.project), *plan.package.warnings]
    if finding := history.found_wrong(session, record):
        warnings.append(finding)
    for name in plan.stale:
        why = "its inputs have changed"
        if distrusted := session.confirmations.distrusted(record.targets[name]):
            why = f"the accelerator once gave other code for {some(distrusted)}"
        warnings.append(f"{name} is stale: {why}, and it was not asked for")
    return warnings + installed.checkout_copies(session, record) + installed.unmet_needs(session.project)

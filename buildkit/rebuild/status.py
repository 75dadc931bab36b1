"""`status` and `rebuild --dry-run`: what is edited, built and installed, and what a rebuild would do about it."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from buildkit.backends.api import BuildContext, LeftOut
from buildkit.backends.choose import backend_for
from buildkit.base import files
from buildkit.base.digests import ABSENT
from buildkit.base.errors import some
from buildkit.base.events import Events
from buildkit.builds import history, installed, switch
from buildkit.cluster import installs
from buildkit.cluster.installs import NodeReport
from buildkit.cluster.link import Unreachable
from buildkit.cluster.messages import Look
from buildkit.model import costs
from buildkit.model.inputs import describe
from buildkit.model.project import Project, WorkDir
from buildkit.model.record import Record
from buildkit.model.replay import Replay
from buildkit.project.fingerprints import Fingerprints
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.plan import Plan, TargetPlan, plan_rebuild, whole_stored_build
from buildkit.session import Session
from buildkit.source.overlay import Overlay


class TargetStatus(Struct, frozen=True):
    edited: list[str]
    # A stored build of its present inputs.
    built: int | None
    installed: str | None
    current: bool
    sha256: str | None
    archs: list[str]
    unconfirmed: list[str]
    differing: list[str]


class StatusReport(Struct, frozen=True, kw_only=True):
    up_to_date: bool = False
    build: int | None
    targets: dict[str, TargetStatus]
    unconfirmed: list[str]
    differing: list[str]
    changed: list[str] = []
    package_files: list[str]
    baseline: str | None = None
    interrupted: bool
    problems: list[str]
    warnings: list[str] = []
    choices: dict[str, str]
    work_dir: str
    nodes: list[NodeReport] = []
    # Of the build that the checkout gives, if that is stored and has been replayed.
    replay: Replay | None = None


class TargetForecast(Struct, frozen=True):
    action: Literal["none", "reinstall", "build"]
    reasons: list[str] = []
    compile: list[str] = []
    configure: bool = False
    configure_cause: str = ""
    estimate_s: float | None = 0


class DryRunReport(Struct, frozen=True):
    up_to_date: bool
    build: int | None
    targets: dict[str, TargetForecast]
    package_files: list[str]
    changed: list[str]
    stale: list[str]
    estimate_s: float | None
    dry_run: bool = True


class Survey(NamedTuple):
    targets: list[str]
    # Those that a rebuild would build, each with its sources.
    to_build: dict[str, list[str]]
    warnings: list[str]


def status(session: Session) -> StatusReport:
    project, pinned = session.project, session.pinned()
    targets, plan = pinned.targets if pinned else {}, None
    if project.has_checkout:
        plan = plan_rebuild(session, [*project.config.targets, *targets], session.scan())
        session.digests.save()
    problems, standing = installed.problems(session, pinned), session.confirmations.standing(targets.values())
    asked = []
    if pinned:
        installed.warn_of_old_processes(session, pinned)
        # With no checkout, nothing can have been edited.
        asked = [TargetPlan(name, (pinned.id, target), [], target) for name, target in targets.items()]
    report = StatusReport(
        build=pinned.id if pinned else None,
        targets={each.name: _of_target(session, each, pinned) for each in (plan.asked if plan else asked)},
        unconfirmed=standing.unconfirmed,
        differing=standing.differing,
        package_files=sorted(pinned.package_changes) if pinned else [],
        interrupted=session.site.interrupted(),
        problems=problems,
        choices={choice.key: choice.value for choice in project.choices},
        work_dir=str(project.work.path),
    )
    if plan:
        report = _with_checkout(session, plan, report)
    nodes, elsewhere = _ask_nodes(session, pinned)
    problems = report.problems + elsewhere
    warnings = list(dict.fromkeys([*report.warnings, *session.events.texts("warning")]))
    return replace(report, up_to_date=not problems, problems=problems, warnings=warnings, nodes=nodes)


def _with_checkout(session: Session, plan: Plan, report: StatusReport) -> StatusReport:
    """Adds to a report on the environment how the checkout differs from it."""
    pinned, problems = plan.pinned, list(report.problems)
    if changed := plan.changed(session.project) if pinned else []:
        problems.append(f"edited since the pinned build: {some(changed)}")
    problems += [f"{each.name}: {each.reason}" for each in plan.asked if each.reason and not each.reuse]
    if pinned and report.differing:
        problems.insert(0, history.differing_remark(pinned, report.differing))
    of_checkout = whole_stored_build(session, plan)
    for record in filter(None, (pinned, of_checkout)):
        if finding := history.found_wrong(session, record):
            session.events.warn(finding)
    return replace(
        report,
        changed=changed,
        package_files=sorted(plan.package.changes),
        baseline=plan.baseline.name if plan.baseline and plan.package.baseline else None,
        problems=problems,
        warnings=plan.package.warnings,
        replay=session.store.verdict(of_checkout) if of_checkout else None,
    )


def _ask_nodes(session: Session, pinned: Record | None) -> tuple[list[NodeReport], list[str]]:
    """What the cluster's nodes hold, and the problems with that."""
    try:
        with session.leaving_the_cluster():
            answers = installs.ask(session, Look(), pinned)
    except Unreachable as error:
        return [], [f"{error.message}. {error.hint}"]
    return installs.reports(answers), [
        f"node {name}: {answer.problem.message}" if answer.problem else f"node {name} holds {answer.holds}"
        for name, answer in answers.items()
        if pinned and not answer.has_record
    ]


def _of_target(session: Session, planned: TargetPlan, pinned: Record | None) -> TargetStatus:
    target = pinned.targets.get(planned.name) if pinned else None
    intact = target is not None and session.site.holds(target)
    standing = session.confirmations.standing([target] if target else [])
    return TargetStatus(
        edited=describe(planned.changes),
        built=planned.reuse[0] if planned.reuse else None,
        installed=str(session.project.installed_at(target.main)) if target and intact else None,
        current=intact and not planned.changes and not standing.differing,
        sha256=target.sha256 if target else None,
        archs=target.evidence.archs if target else [],
        unconfirmed=standing.unconfirmed,
        differing=standing.differing,
    )


def may_download(project: Project) -> bool:
    """Whether a configure may take many minutes."""
    lists = project.checkout / project.subfolder / project.config.source_dir / "CMakeLists.txt"
    uses_cmake = project.backend in ("cmake", "scikit-build-core")
    return uses_cmake and lists.exists() and "FetchContent" in files.read_text(lists)


def survey(session: Session, named: list[str]) -> Survey:
    """Learns what a project that was never built would build, in a folder of its own. It compiles nothing."""
    real, quiet = session.project, Events()
    with tempfile.TemporaryDirectory() as folder:
        trial = replace(real, work=WorkDir(Path(folder), real.work.cache))
        snapshot = Overlay(trial.work).sync(trial.checkout, session.scan().snapshot, quiet)
        fingerprints = Fingerprints(trial, snapshot, session.digests)
        backend = backend_for(BuildContext(trial, fingerprints, session.digests, quiet, is_survey=True))
        backend.configure()
        known = backend.targets()
        only = list(known)[:1] if len(set(known.values())) == 1 else []
        names = named or trial.config.targets or backend.default_targets() or only
        if trial.makes_wheel:  # Its wheel may have more than a survey finds.
            names = [name for name in names if name in known]
        to_build = {name: list(backend.compiles(name)) for name in names}
        return Survey(sorted(known), to_build, quiet.texts("warning"))


def dry_run(session: Session, options: RebuildOptions) -> DryRunReport:
    plan = plan_rebuild(session, options.targets, session.scan(), forced=options.forced)
    session.digests.save()
    record = whole_stored_build(session, plan)
    targets = {target.name: _forecast(session, options, plan, target) for target in plan.asked}
    if not (session.store.ids() or may_download(session.project)):
        first = TargetForecast("build", ["never built"], [], True, "the build tree is new", None)
        with contextlib.suppress(LeftOut):
            for name, sources in survey(session, plan.names()).to_build.items():
                targets[name] = replace(first, compile=sources)
    times = [target.estimate_s for target in targets.values()]
    with session.leaving_the_cluster():
        is_installed = record is not None and switch.holds(session, record)
    wanted = {path: digest or ABSENT for path, (digest, _) in plan.package.changes.items()}
    return DryRunReport(
        up_to_date=is_installed,
        build=record.id if record else None,
        targets=targets,
        package_files=[path for path, digest in wanted.items() if session.site.digest(path) != digest],
        changed=plan.changed(session.project),
        stale=plan.stale,
        estimate_s=None if None in times or not targets else round(sum(filter(None, times)), 1),
    )


def _forecast(session: Session, options: RebuildOptions, plan: Plan, target: TargetPlan) -> TargetForecast:
    if target.reuse and session.site.holds(target.reuse[1]):
        return TargetForecast("none")
    if target.reuse:
        return TargetForecast("reinstall", [f"build {target.reuse[0]} had the same inputs"])
    project, plain = session.project, session.confirmations.plain_sources()
    context = BuildContext(project, plan.fingerprints, session.digests, session.events, plain_sources=plain)
    cause, sources = backend_for(context).forecast(target.name)
    cause = options.forced if options.clean else cause
    if sources is None or options.forced:
        sources = [unit.source for unit in target.previous.evidence.compiles] if target.previous else []
    known = costs.learn(session.store.records, [target.name])
    times = [known.seconds.get(source, 0) for source in sources]
    compiling = max([sum(times) / (project.config.jobs or len(os.sched_getaffinity(0))), *times])
    seconds = compiling + known.overhead + ((bool(cause) and known.configure) or 0)
    estimate = round(seconds, 1) if target.previous else None
    reasons = [*filter(None, [target.reason]), *describe(target.changes)]
    return TargetForecast("build", reasons, sources, bool(cause), cause, estimate)

"""Compares what is edited, what is built and what is installed. It changes nothing."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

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
from buildkit.model.costs import Costs
from buildkit.model.inputs import Change, describe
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


class StatusReport(Struct, frozen=True):
    up_to_date: bool
    build: int | None
    targets: dict[str, TargetStatus]
    unconfirmed: list[str]
    differing: list[str]
    changed: list[str]
    package_files: list[str]
    baseline: str | None
    interrupted: bool
    problems: list[str]
    warnings: list[str]
    choices: dict[str, str]
    work_dir: str
    nodes: list[NodeReport] = []
    # Of the build that the checkout gives, if that is stored and has been replayed.
    replay: Replay | None = None


def status(session: Session) -> StatusReport:
    pinned = session.pinned()
    here = (
        _with_checkout(session, pinned)
        if session.project.has_checkout
        else _without_checkout(session, pinned)
    )
    try:
        with session.leaving_the_cluster():
            answers = installs.ask(session, Look(), pinned)
    except Unreachable as error:
        answers, problems = {}, [f"{error.message}. {error.hint}"]
    else:
        problems = [
            f"node {name}: {answer.problem.message}"
            if answer.problem
            else f"node {name} holds {answer.holds}"
            for name, answer in answers.items()
            if pinned and not answer.has_record
        ]
    problems = here.problems + problems
    return msgspec.structs.replace(
        here,
        up_to_date=not problems,
        problems=problems,
        warnings=list(dict.fromkeys([*here.warnings, *session.events.texts("warning")])),
        nodes=installs.reports(answers),
    )


def _with_checkout(session: Session, pinned: Record | None) -> StatusReport:
    project = session.project
    plan = plan_rebuild(
        session, [*project.config.targets, *(pinned.targets if pinned else ())], session.scan()
    )
    session.digests.save()
    problems = installed.problems(session, pinned)
    changed = plan.changed(project) if pinned else []
    if changed:
        problems.append(f"edited since the pinned build: {some(changed)}")
    problems += [
        f"{target.name}: {target.reason}" for target in plan.asked if target.reason and not target.reuse
    ]
    standing = session.confirmations.standing(pinned.targets.values() if pinned else ())
    if pinned and standing.differing:
        problems.insert(0, history.differing_remark(pinned, standing.differing))
    if pinned:
        installed.warn_of_old_processes(session, pinned)
    of_checkout = whole_stored_build(session, plan)
    for record in filter(None, (pinned, of_checkout)):
        if finding := history.found_wrong(session, record):
            session.events.warn(finding)
    return StatusReport(
        replay=session.store.verdict(of_checkout) if of_checkout else None,
        up_to_date=not problems,
        build=pinned.id if pinned else None,
        targets={
            target.name: _of_target(
                session, target.name, target.changes, target.reuse[0] if target.reuse else None, pinned
            )
            for target in plan.asked
        },
        unconfirmed=standing.unconfirmed,
        differing=standing.differing,
        changed=changed,
        package_files=sorted(plan.package.changes),
        baseline=plan.baseline.name if plan.baseline and plan.package.baseline else None,
        interrupted=session.site.interrupted(),
        problems=problems,
        warnings=[*plan.package.warnings, *session.events.texts("warning")],
        choices={choice.key: choice.value for choice in project.choices},
        work_dir=str(project.work.path),
    )


def _without_checkout(session: Session, pinned: Record | None) -> StatusReport:
    """Nothing can have been edited."""
    problems, targets = installed.problems(session, pinned), pinned.targets if pinned else {}
    standing = session.confirmations.standing(targets.values())
    if pinned:
        installed.warn_of_old_processes(session, pinned)
    return StatusReport(
        up_to_date=not problems,
        build=pinned.id if pinned else None,
        targets={
            name: _of_target(session, name, [], pinned.id if pinned else None, pinned) for name in targets
        },
        unconfirmed=standing.unconfirmed,
        differing=standing.differing,
        changed=[],
        package_files=sorted(pinned.package_changes) if pinned else [],
        baseline=None,
        interrupted=session.site.interrupted(),
        problems=problems,
        warnings=session.events.texts("warning"),
        choices={choice.key: choice.value for choice in session.project.choices},
        work_dir=str(session.project.work.path),
    )


def _of_target(
    session: Session, name: str, changes: Sequence[Change], built: int | None, pinned: Record | None
) -> TargetStatus:
    target = pinned.targets.get(name) if pinned else None
    intact = target is not None and session.site.holds(target)
    standing = session.confirmations.standing([target] if target else [])
    return TargetStatus(
        edited=describe(changes),
        built=built,
        installed=str(session.project.installed_at(target.main)) if target and intact else None,
        current=intact and not changes and not standing.differing,
        sha256=target.files[target.main].sha256 if target else None,
        archs=target.evidence.archs if target else [],
        unconfirmed=standing.unconfirmed,
        differing=standing.differing,
    )


# MERGED Learns what a project that was never built would build, in a folder of its own. It compiles nothing.


class Survey(NamedTuple):
    targets: list[str]
    # Those that a rebuild would build, each with its sources.
    to_build: dict[str, list[str]]
    warnings: list[str]


def may_download(project: Project) -> bool:
    """Whether a configure may take many minutes."""
    lists = project.checkout / project.subfolder / project.config.source_dir / "CMakeLists.txt"
    uses_cmake = project.backend in ("cmake", "scikit-build-core")
    return uses_cmake and lists.exists() and "FetchContent" in files.read_text(lists)


def survey(session: Session, named: list[str]) -> Survey:
    real, quiet = session.project, Events()
    with tempfile.TemporaryDirectory() as folder:
        trial = msgspec.structs.replace(real, work=WorkDir(Path(folder), real.work.cache))
        snapshot = Overlay(trial.work).sync(trial.checkout, session.scan().snapshot, quiet)
        fingerprints = Fingerprints(trial, snapshot, session.digests)
        backend = backend_for(BuildContext(trial, fingerprints, session.digests, quiet, is_survey=True))
        backend.configure()
        known = backend.targets()
        only = list(known)[:1] if len(set(known.values())) == 1 else []
        names = named or trial.config.targets or backend.default_targets() or only
        if trial.makes_wheel:  # Its wheel may have more than a survey finds.
            names = [name for name in names if name in known]
        return Survey(
            sorted(known), {name: list(backend.compiles(name)) for name in names}, quiet.texts("warning")
        )


# MERGED What `rebuild` would do, and how long it would take. It changes nothing.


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


def dry_run(session: Session, options: RebuildOptions) -> DryRunReport:
    plan = plan_rebuild(session, options.targets, session.scan(), forced=options.forced)
    session.digests.save()
    record = whole_stored_build(session, plan)
    targets = {target.name: _forecast(session, options, plan, target) for target in plan.asked}
    if not (session.store.ids() or may_download(session.project)):
        with contextlib.suppress(LeftOut):
            for name, sources in survey(session, plan.names()).to_build.items():
                targets[name] = TargetForecast(
                    "build", ["never built"], sources, True, "the build tree is new", None
                )
    times = [target.estimate_s for target in targets.values()]
    with session.leaving_the_cluster():
        is_installed = record is not None and switch.holds(session, record)
    return DryRunReport(
        up_to_date=is_installed,
        build=record.id if record else None,
        targets=targets,
        package_files=[
            path
            for path, (digest, _) in plan.package.changes.items()
            if session.site.digest(path) != (digest or ABSENT)
        ],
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
    seconds = _estimate(
        sources, bool(cause), costs.learn(session.store.records, [target.name]), project.config.jobs
    )
    reasons = [*filter(None, [target.reason]), *describe(target.changes)]
    return TargetForecast(
        "build", reasons, sources, bool(cause), cause, round(seconds, 1) if target.previous else None
    )


def _estimate(sources: Iterable[str], configures: bool, known: Costs, jobs: int | None) -> float:
    times = [known.seconds.get(source, 0) for source in sources]
    compiling = max([sum(times) / (jobs or len(os.sched_getaffinity(0))), *times])
    return compiling + known.overhead + ((configures and known.configure) or 0)

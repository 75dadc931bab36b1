"""Compares what is edited, what is built and what is installed. It changes nothing."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from buildkit.base.errors import some
from buildkit.builds import history, installed, nodes, unconfirmed
from buildkit.builds.nodes import NodeReport
from buildkit.cluster.link import Unreachable
from buildkit.cluster.messages import Look
from buildkit.model.inputs import Change, describe
from buildkit.model.record import Record
from buildkit.model.replay import Replay
from buildkit.rebuild.plan import plan_rebuild, whole_stored_build
from buildkit.session import Session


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
            answers = nodes.ask(session, Look(), pinned)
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
        nodes=nodes.reports(answers),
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
        problems.insert(0, unconfirmed.differs(pinned, standing.differing))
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

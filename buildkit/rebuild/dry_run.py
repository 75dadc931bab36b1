"""What `rebuild` would do, and how long it would take. It changes nothing."""

import contextlib
import os
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from buildkit.backends.api import BuildContext, LeftOut
from buildkit.backends.choose import backend_for
from buildkit.base.digests import ABSENT
from buildkit.builds import switch
from buildkit.model import costs
from buildkit.model.costs import Costs
from buildkit.model.inputs import describe
from buildkit.rebuild import survey
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.plan import Plan, plan_rebuild, whole_stored_build
from buildkit.rebuild.target_plan import TargetPlan
from buildkit.session import Session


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
    if not (session.store.ids() or survey.may_download(session.project)):
        with contextlib.suppress(LeftOut):
            for name, sources in survey.survey(session, plan.names()).to_build.items():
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

"""Compares what is edited, what is built and what is installed. It changes nothing."""

from typing import Any

from buildkit.backends.ninja import forecast
from buildkit.backends.ninja.tree import Tree
from buildkit.base.digests import ABSENT
from buildkit.base.errors import some
from buildkit.builds import installed
from buildkit.install import imports
from buildkit.model import costs
from buildkit.model.inputs import describe
from buildkit.model.record import Record
from buildkit.rebuild.plan import Plan, plan_rebuild, whole_stored_build
from buildkit.rebuild.target_plan import TargetPlan, estimate
from buildkit.session import Session
from buildkit.verify.built import differs


def status(session: Session) -> dict[str, Any]:
    site, pinned = session.site, session.pinned()
    found = plan_rebuild(session, [*session.project.config.targets, *(pinned.targets if pinned else ())])
    session.digests.save()
    problems = environment_problems(session, pinned)
    changed = found.changed(session.project.package_dir) if pinned else []
    if changed:
        problems.append(f"edited since the pinned build: {some(changed)}")
    problems += [f"{plan.name}: {plan.reason}" for plan in found.asked if plan.reason and not plan.reuse]
    standing = session.confirmations.standing(pinned.targets.values() if pinned else ())
    if pinned and standing.differing:
        problems.insert(0, differs(pinned, standing.differing))
    if pinned:
        installed.warn_of_old_processes(session, pinned)
    return {
        "ok": not problems,
        "up_to_date": not problems,
        "build": pinned.id if pinned else None,
        "targets": {plan.name: _target_status(session, plan, pinned) for plan in found.asked},
        **standing._asdict(),
        "changed": changed,
        "package_files": sorted(found.package.changes),
        "baseline": found.baseline.name if found.baseline and found.package.baseline else None,
        "interrupted": site.interrupted(),
        "problems": problems,
        "warnings": [*found.package.warnings, *session.events.texts("warning")],
        "choices": {choice.key: choice.value for choice in session.project.choices},
        "work_dir": str(session.project.work.path),
    }


def environment_problems(session: Session, pinned: Record | None) -> list[str]:
    site = session.site
    problems = ["an install was interrupted"] if site.interrupted() else []
    if site.pin_damaged:
        return [*problems, f"{site.pin_path} is damaged"]
    if site.pin is None:
        return [*problems, "no build is installed in this environment"]
    if pinned is None:
        is_lost = site.pin.store == session.store.id and not session.store.record(site.pin.build)
        whose = "has no readable record" if is_lost else "is another checkout's"
        return [*problems, f"the installed build, {site.pin.build}, {whose}"]
    if drift := site.drift():
        problems.append(f"no longer installed as pinned: {some(drift)}")
    for library in pinned.libraries():
        problems += [f"{shadow} is imported instead of {library}" for shadow in site.shadows(library)]
    return problems + imports.misdirected(session.project, pinned)


def dry_run(session: Session, names: list[str], forced: str) -> dict[str, Any]:
    """What `rebuild` would do."""
    found = plan_rebuild(session, names, forced=forced)
    session.digests.save()
    record = whole_stored_build(session, found)
    idle = record is not None and session.installer().holds(record)
    targets = {plan.name: _target_forecast(session, found, plan, forced) for plan in found.asked}
    times = [target["estimate_s"] for target in targets.values()]
    return {
        "ok": True,
        "dry_run": True,
        "up_to_date": idle,
        "build": record.id if record else None,
        "targets": targets,
        "package_files": [
            path
            for path, (digest, _) in found.package.changes.items()
            if session.site.digest(path) != (digest or ABSENT)
        ],
        "changed": found.changed(session.project.package_dir),
        "stale": found.stale,
        "estimate_s": None if None in times or not targets else round(sum(times), 1),
    }


def _target_forecast(session: Session, found: Plan, plan: TargetPlan, forced: str) -> dict[str, Any]:
    if plan.reuse:
        installed = all(
            session.site.digest(path) == file.digest for path, file in plan.reuse[1].files.items()
        )
        reasons = [] if installed else [f"build {plan.reuse[0]} had the same inputs"]
        return {
            "action": "none" if installed else "reinstall",
            "reasons": reasons,
            "compile": [],
            "configure": False,
            "configure_cause": "",
            "estimate_s": 0,
        }
    tree = Tree(session.project, found.fingerprints, session.digests, session.events)
    cause, sources = forecast.of_target(tree, plan.name, session.confirmations.plain_sources())
    cause = forced if forced == "--clean" else cause
    if sources is None or forced:
        sources = [unit.source for unit in plan.previous.evidence.compiles] if plan.previous else []
    known = costs.learn(session.store.records, [plan.name])
    return {
        "action": "build",
        "reasons": [*filter(None, [plan.reason]), *describe(plan.changes)],
        "compile": sources,
        "configure": bool(cause),
        "configure_cause": cause,
        "estimate_s": round(estimate(sources, bool(cause), known, session.project.config.jobs), 1)
        if plan.previous
        else None,
    }


def _target_status(session: Session, plan: TargetPlan, pinned: Record | None) -> dict[str, Any]:
    target = pinned.targets.get(plan.name) if pinned else None
    intact = target is not None and all(
        session.site.digest(path) == file.digest for path, file in target.files.items()
    )
    main = target.main if target else None
    standing = session.confirmations.standing([target] if target else [])
    return {
        "edited": describe(plan.changes),
        "built": plan.reuse[0] if plan.reuse else None,
        "installed": str(session.project.installed / main) if main and intact else None,
        "current": intact and not plan.changes and not standing.differing,
        "sha256": target.files[main].sha256 if target and main else None,
        "archs": target.evidence.archs if target else [],
        **standing._asdict(),
    }

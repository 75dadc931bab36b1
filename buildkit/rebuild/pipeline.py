"""One rebuild: scan, plan, build what has to be built, install and pin."""

import contextlib
import time
from typing import Any

from buildkit.base import units
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Events
from buildkit.builds import installed, switch
from buildkit.install import imports, probe
from buildkit.model.record import Evidence, Record
from buildkit.project import last_flags
from buildkit.project.resolve import Request
from buildkit.rebuild import storing
from buildkit.rebuild.idle import Stamp
from buildkit.rebuild.options import Hooks, RebuildOptions
from buildkit.rebuild.plan import Plan, plan_rebuild, whole_stored_build
from buildkit.rebuild.start_over import Made, make
from buildkit.session import Session, exclusive
from buildkit.store.builds import check_name

# Long enough for what was just written to get a signature that a later change cannot share.
_SETTLE_S = 0.025


def rebuild(
    request: Request,
    options: RebuildOptions,
    events: Events,
    *,
    stamp: Stamp | None = None,
    hooks: Hooks | None = None,
) -> dict[str, Any]:
    """Returns the report. `stamp` is left if the next run would have nothing to do."""
    started, hooks = time.time(), hooks or Hooks()
    if options.name is not None:
        check_name(options.name)
    with exclusive(request, events) as session:
        found = plan_rebuild(session, list(options.targets), forced=options.forced)
        stored = whole_stored_build(session, found)
        idle = stored is not None and (not options.install or session.installer().holds(stored))
        hooks.planned(session, found, idle=idle)
        if not idle:
            _say_plan(session, found)
        made = (
            Made(stored, found, {}, is_new=False) if stored else make(session, found, options, hooks, started)
        )
        record, is_new, built = made.record, made.is_new, bool(made.evidence)
        try:
            installed_files = _install(session, made, options)
            answer = _report(session, made.found, record, made.evidence, installed=options.install)
            looked: tuple[Session, Plan] | None = (session, made.found)
            if built:
                # Two surveys of a large checkout at once would double the memory.
                del found, made, looked
                looked = _look_again(session, record, list(answer["targets"]))
            if idle:
                events.say("", f"build {record.id} is up to date")
            else:
                took = units.duration(time.time() - started)
                events.say("", f"build {record.id} {'pinned' if options.install else 'stored'} in {took}")
        finally:
            if is_new:
                storing.store_logs(session, record)
        if stamp and looked and options.install and (idle or built):
            _leave_stamp(stamp, *looked, record)
    return answer | {
        "up_to_date": idle,
        "superseded": looked is None,
        "installed_files": installed_files,
        "warnings": events.texts("warning"),
        "repaired": events.texts("repaired"),
    }


def _say_plan(session: Session, found: Plan) -> None:
    events = session.events
    installed.say_choices(session)
    if found.pinned and (changed := found.changed(session.project.package_dir)):
        events.say("changed", some(changed), changed=changed)
    for plan in found.asked:
        if plan.reason and not plan.reuse:
            events.say("build", f"{plan.name}: {plan.reason}")
        elif plan.reuse and not (found.pinned and found.pinned.id == plan.reuse[0]):
            events.say("reuse", f"{plan.name} of build {plan.reuse[0]}, which had the same inputs")
    for note in found.package.notes:
        events.once("note", note)


def _install(session: Session, made: Made, options: RebuildOptions) -> list[str]:
    """Returns the files that it changed."""
    record, changed = made.record, []
    for plan in made.found.asked:
        wanted = session.project.config.ops.get(plan.name, [])
        probe.require_ops(plan.name, wanted, record.targets[plan.name].evidence.ops)
    with session.store.naming(options.name, record.id) if options.name else contextlib.nullcontext():
        if options.install and not session.installer().holds(record):
            drift = session.site.drift()
            changed = switch.install(session, record, overwrite=options.overwrite)
            if drift:
                session.events.say(
                    "repaired", f"{some(drift)} had been replaced or removed, as a reinstall does"
                )
            installed.say_installed(session, record, changed)
        elif options.install:
            imports.require_found(session.project, record)
    if options.install:
        with session.events.optional("other commands will not know this one's flags"):
            last_flags.save(session.project.work.path.parent, session.request.flags)
    for warning in _standing_warnings(session, made.found, record):
        session.events.warn(warning)
    if options.install:
        installed.warn_of_old_processes(session, record)
    return changed


def _standing_warnings(session: Session, found: Plan, record: Record) -> list[str]:
    """Those that hold for as long as nothing changes."""
    stale = []
    for name in found.stale:
        distrusted = session.confirmations.distrusted(record.targets[name])
        why = (
            f"the accelerator once gave other code for {some(distrusted)}"
            if distrusted
            else "its inputs have changed"
        )
        stale.append(f"{name} is stale: {why}, and it was not asked for")
    return [
        *found.package.warnings,
        *stale,
        *installed.checkout_copies(session, record),
        *installed.unmet_needs(session.project),
    ]


def _look_again(session: Session, record: Record, names: list[str]) -> tuple[Session, Plan] | None:
    """None if something was saved during the build, which is then valid but no longer the latest."""
    time.sleep(_SETTLE_S)
    try:
        later = session.renewed()
        again = plan_rebuild(later, names)
        with contextlib.suppress(OSError):
            later.digests.save()
    except (BuildkitError, OSError) as error:
        reason = str(error)
    else:
        current = all(again.planner.is_current(record.targets[name]) for name in names)
        same_config = later.project.config == session.project.config
        if current and same_config and again.package.digest == record.package_digest:
            return later, again
        reason = some(again.changed(later.project.package_dir)) or "the config"
    session.events.warn(f"build {record.id} is superseded by a change while it ran ({reason}): rebuild again")
    return None


def _leave_stamp(stamp: Stamp, session: Session, found: Plan, record: Record) -> None:
    project, known = session.project, session.digests
    if whole_stored_build(session, found) != record or not session.installer().holds(record):
        return
    warnings = _standing_warnings(session, found, record)
    package = f"{project.package_dir}/"
    seen = known.seen.signatures | {
        f"{project.checkout}/{path}": signature
        for path, signature in found.scan.signatures.items()
        if path in found.fingerprints.consulted or path.startswith(package) or path.endswith(".gitignore")
    }
    if known.seen.unsettled.isdisjoint(seen):
        answer = _report(session, found, record, {}, installed=True)
        answer |= {
            "up_to_date": True,
            "superseded": False,
            "installed_files": [],
            "warnings": warnings,
            "repaired": [],
        }
        stamp.leave(seen, (answer, installed.process_question(session, record)))


def _report(
    session: Session, found: Plan, record: Record, fresh: dict[str, Evidence], *, installed: bool
) -> dict[str, Any]:
    names = [plan.name for plan in found.asked]
    return {
        "ok": True,
        "build": record.id,
        "targets": {
            name: installed.target_report(session, record.targets[name], fresh.get(name), installed=installed)
            for name in names
        },
        "stale": found.stale,
        "package_files": sorted(record.package_changes),
        "choices": {choice.key: choice.value for choice in session.project.choices},
        "work_dir": str(session.project.work.path),
    }

"""The install step of a rebuild, and the stamp that lets the next one answer from stat alone."""

import contextlib
import json
import time

import msgspec

from buildkit.base.errors import BuildkitError, some
from buildkit.builds import installed, switch
from buildkit.install import probe
from buildkit.model.draft import TrialReport
from buildkit.model.record import Record
from buildkit.project import last_flags
from buildkit.rebuild import report
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.plan import Plan, plan_rebuild, whole_stored_build
from buildkit.rebuild.stamp import IdleAnswer
from buildkit.session import Session

# Long enough for what was just written to get a signature that a later change cannot share.
_SETTLE_S = 0.025


def install(run: Rebuilding, plan: Plan, record: Record) -> list[str]:
    """Names and installs the build, as far as the options ask. Returns the files that changed."""
    session, options, changed = run.session, run.options, []
    project, events = session.project, session.events
    for name in plan.names():
        probe.require_ops(name, project.config.ops.get(name, []), record.targets[name].evidence.ops)
    with session.store.naming(options.name, record.id) if options.name else contextlib.nullcontext():
        if options.install and not switch.holds(session, record):
            drift = session.site.drift()
            changed = switch.install(session, record, overwrite=options.overwrite)
            if drift:
                events.say("repaired", f"{some(drift)} had been replaced or removed, as a reinstall does")
            installed.say_installed(session, record, changed)
        elif options.install:
            probe.require_found(project, record)
    if options.install:
        with events.optional("other commands will not know this one's flags"):
            last_flags.save(project.work.path.parent, session.request.flags)
    for warning in report.lasting_warnings(session, plan, record):
        events.warn(warning)
    if options.install:
        installed.warn_of_old_processes(session, record)
    return changed


def stamp_if_current(run: Rebuilding, record: Record, names: list[str]) -> bool:
    """Leaves the stamp if the checkout still gives this build, and returns whether it does. If not, it warns."""
    time.sleep(_SETTLE_S)
    try:
        later = run.session.renewed()
        plan = plan_rebuild(later, names, later.scan())
        with contextlib.suppress(OSError):
            later.digests.save()
    except (BuildkitError, OSError) as error:
        reason = str(error)
    else:
        is_current = all(plan.planner.is_current(record.targets[name]) for name in names)
        if is_current and later.project.config == run.session.project.config and plan.has_package_of(record):
            leave_stamp(run, later, plan, record)
            return True
        reason = some(plan.changed(later.project)) or "the config"
    warning = f"build {record.id} is superseded by a change while it ran ({reason}): rebuild again"
    run.session.events.warn(warning)
    return False


def leave_stamp(run: Rebuilding, session: Session, plan: Plan, record: Record) -> None:
    """Leaves the stamp if the next run would be idle. `plan` is of `session`, which may be later than the run's."""
    project, seen = session.project, session.digests.seen
    # No stat here tells whether a node has changed.
    if not (run.stamp and run.options.install) or session.cluster:
        return
    if whole_stored_build(session, plan) != record or not session.installer().holds(record):
        return
    warnings = report.lasting_warnings(session, plan, record)
    signatures = dict(seen.signatures)
    for path, signature in plan.scan.signatures.items():
        is_input = path in plan.fingerprints.consulted or project.path_from_checkout(path)
        if is_input or path.endswith(".gitignore"):
            signatures[f"{project.checkout}/{path}"] = signature
    if seen.unsettled.isdisjoint(signatures):
        idle = msgspec.structs.replace(report.of_run(run, plan, record, {}, is_idle=True), warnings=warnings)
        reports = (idle, TrialReport(record.id, up_to_date=True))
        lines = (json.dumps({"ok": True, **msgspec.to_builtins(each)}) for each in reports)
        run.stamp.leave(signatures, IdleAnswer(installed.on_disk(session, record), warnings, *lines))

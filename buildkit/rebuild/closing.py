"""After the install: was anything saved meanwhile, and may the next rebuild answer from stat alone?"""

import contextlib
import json
import time

import msgspec

from buildkit.base.errors import BuildkitError, some
from buildkit.builds import installed
from buildkit.model.draft import TrialReport
from buildkit.model.record import Record
from buildkit.rebuild import report
from buildkit.rebuild.idle import IdleAnswer
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.plan import Plan, plan_rebuild, whole_stored_build
from buildkit.session import Session

# Long enough for what was just written to get a signature that a later change cannot share.
_SETTLE_S = 0.025


def stamp_if_current(run: Rebuilding, record: Record, names: list[str]) -> bool:
    """Whether the checkout still gives this build. If not, the build is valid but no longer the latest."""
    time.sleep(_SETTLE_S)
    try:
        later = run.session.renewed()
        plan = plan_rebuild(later, names, later.scan())
        with contextlib.suppress(OSError):
            later.digests.save()
    except (BuildkitError, OSError) as error:
        reason = str(error)
    else:
        current = all(plan.planner.is_current(record.targets[name]) for name in names)
        if (
            current
            and later.project.config == run.session.project.config
            and plan.package.digest == record.package_digest
            and plan.package.matches(record.package_changes)
        ):
            leave_stamp(run, later, plan, record)
            return True
        reason = some(plan.changed(later.project)) or "the config"
    run.session.events.warn(
        f"build {record.id} is superseded by a change while it ran ({reason}): rebuild again"
    )
    return False


def leave_stamp(run: Rebuilding, session: Session, plan: Plan, record: Record) -> None:
    """`plan` was made in `session`, which may be later than the run's."""
    project, seen = session.project, session.digests.seen
    # No stat here tells whether a node has changed.
    if not (run.stamp and run.options.install) or session.cluster:
        return
    if whole_stored_build(session, plan) != record or not session.installer().holds(record):
        return
    warnings = report.lasting_warnings(session, plan, record)
    signatures = seen.signatures | {
        f"{project.checkout}/{path}": signature
        for path, signature in plan.scan.signatures.items()
        if path in plan.fingerprints.consulted
        or project.path_from_checkout(path)
        or path.endswith(".gitignore")
    }
    if seen.unsettled.isdisjoint(signatures):
        idle = msgspec.structs.replace(
            report.of_run(run, plan, record, {}, [], is_idle=True), warnings=warnings
        )
        reports = (idle, TrialReport(record.id, up_to_date=True))
        lines = (json.dumps({"ok": True, **msgspec.to_builtins(each)}) for each in reports)
        run.stamp.leave(signatures, IdleAnswer(installed.on_disk(session, record), warnings, *lines))

"""Compares the pinned build's code with a plain compiler's: all of it, or the unconfirmed objects."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from buildkit.audit import clean_build
from buildkit.audit.confirm import Confirmer, say_findings
from buildkit.base import units
from buildkit.base.errors import BuildkitError, Failure, UsageError, some
from buildkit.binary.compare import Comparison
from buildkit.builds import history, installed
from buildkit.model.record import Record
from buildkit.session import Session


class TargetAudit(Struct, frozen=True):
    status: Literal["same", "differs", "unproven"]
    differences: list[str]
    unproven: list[str]
    # How many were compared, and the sources that were compiled for it.
    functions: int
    kernels: int
    compiled: list[str]
    unconfirmed: list[str]
    differing: list[str]


class AuditReport(Struct, frozen=True):
    build: int
    targets: dict[str, TargetAudit]
    unconfirmed: list[str]
    differing: list[str]


def audit(session: Session, names: list[str]) -> AuditReport:
    """Audits the pinned build against a clean one. `session` must be exclusive."""
    pinned, names = _pinned(session, names)
    compared = clean_build.compare_with(session, pinned, names)
    for name, result in compared.items():
        _say(session, name, result)
        say_findings(session.events, result)
    try:
        # After a difference, this finds the sources that the accelerator got wrong, if it is at fault.
        Confirmer(session, pinned, names).run(compared)
    except Failure as error:
        session.events.warn(f"not every object could be checked by itself: {error.message}")
    compiled = {name: [unit.source for unit in pinned.targets[name].evidence.compiles] for name in names}
    report = _report(session, pinned, compared, compiled)
    if differing := [name for name, result in compared.items() if result.differences]:
        hint = 'Run `buildkit rebuild --clean --force`; if this fails again, set accelerate = "off" and report it.'
        message = f"{', '.join(differing)} of build {pinned.id} is not what a clean build gives"
        raise Failure("audit", message, history.PLAIN_REBUILD if report.differing else hint, **asdict(report))
    return report


def quick(session: Session, names: list[str], *, again: bool = True) -> AuditReport:
    """Audits only the accelerated objects that are not confirmed. `session` must be exclusive."""
    pinned, names = _pinned(session, names)
    confirmer = Confirmer(session, pinned, names, again=again)
    failure = None
    try:
        confirmer.run()
    except BuildkitError as error:
        failure = error
    compared = {name: _all_known(session, pinned, name, confirmer.compared[name]) for name in names}
    for name, result in compared.items():
        _say(session, name, result, confirmer.compiled[name])
    report = _report(session, pinned, compared, confirmer.compiled)
    if failure := history.differing_failure(pinned, report.differing) or failure:
        failure.details |= asdict(report)
        raise failure
    return report


def require_nothing_unproven(report: AuditReport) -> None:
    if reasons := [reason for target in report.targets.values() for reason in target.unproven]:
        hint = 'Remove that cause and audit again. With accelerate = "off", no object needs confirming.'
        message = f"build {report.build} is unproven: {some(reasons, 3)}"
        raise Failure("audit", message, hint, **asdict(report))


def _pinned(session: Session, names: list[str]) -> tuple[Record, list[str]]:
    pinned = session.pinned()
    if problems := installed.problems(session, pinned):
        raise Failure("not-pinned", "; ".join(problems), "Run `buildkit rebuild` first.")
    assert pinned
    if unknown := [name for name in names if name not in pinned.targets]:
        hint = f"It has {', '.join(pinned.targets)}."
        raise UsageError("unknown-target", f"build {pinned.id} has no target {some(unknown)}", hint)
    return pinned, list(dict.fromkeys(names or pinned.targets))


def _all_known(session: Session, pinned: Record, name: str, now: Comparison) -> Comparison:
    """The comparison with all that earlier runs found, each line under the name of its source."""
    result, known = Comparison(functions=now.functions, kernels=now.kernels), session.confirmations
    for identity, unit in pinned.targets[name].accelerated().items():
        if difference := known.difference(identity):
            result.differences += (f"{unit.source}: {line}" for line in difference.differences)
        else:
            found = known.confirmation(identity)
            reasons = found.unproven if found else ["it was not compiled plainly"]
            result.unproven += (f"{unit.source}: {line}" for line in reasons)
    return result


def _verdict(result: Comparison) -> Literal["same", "differs", "unproven"]:
    return "differs" if result.differences else "unproven" if result.unproven else "same"


def _say(session: Session, name: str, result: Comparison, compiled: list[str] | None = None) -> None:
    counts = f"{units.plural(result.functions, 'host function')} and {units.plural(result.kernels, 'kernel')}"
    detail = "nothing was compiled" if compiled == [] else f"{counts} compared"
    session.events.say("audit", f"{name}: {_verdict(result)}  ({detail})")


def _report(
    session: Session, pinned: Record, compared: dict[str, Comparison], compiled: dict[str, list[str]]
) -> AuditReport:
    standing = session.confirmations.standing
    targets = {}
    for name, result in compared.items():
        findings = (result.differences, result.unproven, result.functions, result.kernels)
        known = standing([pinned.targets[name]])
        targets[name] = TargetAudit(_verdict(result), *findings, sorted(compiled[name]), *known)
    return AuditReport(pinned.id, targets, *standing(pinned.targets[name] for name in compared))

"""`ops accept`: the plan's four gates in order, up to the first that fails."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from buildkit.base.errors import some
from buildkit.base.events import Events
from buildkit.base.units import plural
from buildkit.measure.catalogue import Catalogue
from buildkit.measure.serving import read_results
from buildkit.model.gate import Finding
from buildkit.ops import checklist, compile_all, coverage, plan
from buildkit.ops.causes import CompileReport
from buildkit.ops.checklist import DeviceOptions
from buildkit.ops.colours import COLOURS
from buildkit.ops.coverage import Coverage
from buildkit.ops.observations import Machine
from buildkit.ops.plan import GATES, Devices, Files, Operators
from buildkit.ops.serving import ServingRun, performance, run_from, stability

# Drivers keep some memory for themselves.
_USABLE_MEMORY = 0.95


class AcceptanceGate(msgspec.Struct, frozen=True):
    """One gate's result. `evidence` is all that was checked, and `failures` the part that failed."""

    gate: str
    name: str
    status: Literal["pass", "fail", "not run"]
    evidence: list[str] = []
    failures: list[str] = []


class Acceptance(msgspec.Struct):
    """The report of `ops accept`. `accepted` needs all four gates."""

    accepted: bool = False
    gates: list[AcceptanceGate] = []
    compile: CompileReport | None = None
    coverage: Coverage | None = None


def accept(options: DeviceOptions, path: Path, only: Sequence[str], events: Events) -> Acceptance:
    wanted = [gate.upper() for gate in only] or list(GATES)
    agreed = plan.read(path, wanted)
    report = Acceptance()

    def runs(patterns: Files) -> list[ServingRun]:
        files = plan.locate(path, patterns)
        return [run_from(str(file), result) for file in files for result in read_results(file)]

    def check(gate: str) -> list[Finding]:
        if gate == "G1" and agreed.devices:
            project = checklist.find_project(options, events)
            with checklist.opened(options, project, Catalogue(), events) as device:
                return devices(agreed.devices, device.machine)
        if gate == "G2" and agreed.operators:
            return _operators(agreed.operators, path, options, report, events)
        if gate == "G3" and (bounds := agreed.performance):
            return performance(bounds, runs(bounds.baseline), runs(bounds.candidate))
        assert agreed.stability
        return stability(agreed.stability, runs(agreed.stability.results))

    for gate, name in GATES.items():
        if gate not in wanted or any(earlier.status == "fail" for earlier in report.gates):
            report.gates.append(AcceptanceGate(gate, name, "not run"))
            continue
        findings = check(gate)
        evidence = [finding.text for finding in findings]
        failures = [finding.text for finding in findings if not finding.passed]
        report.gates.append(AcceptanceGate(gate, name, "fail" if failures else "pass", evidence, failures))
    report.accepted = all(gate.status == "pass" for gate in report.gates)
    return report


def _operators(
    agreed: Operators, path: Path, options: DeviceOptions, report: Acceptance, events: Events
) -> list[Finding]:
    catalogue = Catalogue([*options.catalogues, *plan.locate(path, agreed.catalogue)])
    core = catalogue.select(agreed.core or ["core"])
    required = {entry.name for entry in core if agreed.core and entry.name in agreed.core}
    project = checklist.find_project(options, events)
    if project and agreed.compile:
        report.compile = compile_all.compile_all(options.request, agreed.targets, catalogue, events)
        findings = _compiled([entry.name for entry in core], report.compile)
        if not all(finding.passed for finding in findings):
            return findings
        # What this checkout builds must be in the service too.
        required |= {op.name for op in report.compile.ops}
    elif agreed.targets and agreed.compile:
        return [Finding("fail", f"there is no checkout here in which to compile {', '.join(agreed.targets)}")]
    else:
        why = "there is no checkout here" if agreed.compile else "the plan says so"
        findings = [Finding("pass", f"nothing is compiled, as {why}: the installed build is what is checked")]
    settings = options.settings._replace(dtype=options.settings.dtype or agreed.dtype or "")
    with checklist.opened(options._replace(settings=settings), project, catalogue, events) as device:
        report.coverage = coverage.measure(device, core, required)
    return findings + _coloured(report.coverage, required)


def devices(order: Devices, machine: Machine) -> list[Finding]:
    cards = machine.cards
    names = some(dict.fromkeys(card.name for card in cards))
    are_ordered = all(_words(order.name) in _words(card.name) for card in cards)
    findings = [
        Finding.that(len(cards) == order.count, f"{len(cards)} found, {order.count} ordered"),
        Finding.that(are_ordered, f"{names} found, {order.name} ordered"),
    ]
    if order.memory_gb:
        least = min((card.memory for card in cards), default=0) / 1e9
        text = f"{least:.1f} GB on the smallest, {order.memory_gb:g} GB ordered"
        findings.append(Finding.that(least >= order.memory_gb * _USABLE_MEMORY, text))
    return findings


def _words(name: str) -> str:
    """A name's words between spaces, so that an A100 does not pass for an A10, nor a Z100L for a Z100."""
    words = "".join(c if c.isalnum() else " " for c in name.lower()).split()
    return f" {' '.join(words)} "


def _compiled(core: Collection[str], report: CompileReport) -> list[Finding]:
    built = [op for op in report.ops if op.name in core]
    if blocked := [op for op in built if op.status != "compiled"]:
        return [Finding("fail", f"{op.name} does not compile: {op.reason}") for op in blocked]
    targets = ", ".join(target.name for target in report.targets)
    # A library that does not link takes its other operators with it.
    unbuilt = {target.name for target in report.targets if not target.built}
    if broken := sorted({op.target for op in built} & unbuilt):
        return [Finding("fail", f"{some(broken)} holds core operators and does not build: see `ops compile`")]
    return [Finding("pass", f"{targets}: {plural(len(built), 'core operator')}, all compiled")]


def _coloured(report: Coverage, required: Collection[str]) -> list[Finding]:
    """Judges the core operators. One that was not run fails only if `required`, as platforms differ."""
    red = [row for row in report.ops if row.colour == "red"]
    findings = [Finding("fail", f"{row.name} is red: {row.reason}") for row in red]
    counts = ", ".join(f"{sum(row.colour == each for row in report.ops)} {each}" for each in COLOURS)
    findings.append(Finding.that(bool(report.ops), f"core operators: {counts}"))
    for reason in dict.fromkeys(skipped.reason for skipped in report.not_run):
        names = [skipped.name for skipped in report.not_run if skipped.reason == reason]
        findings.append(Finding.that(not set(names) & set(required), f"not run, as {reason}: {some(names)}"))
    return findings

"""`ops accept`: the plan's four gates in order, up to the first that fails."""

from collections.abc import Sequence
from pathlib import Path

from buildkit.base.events import Events
from buildkit.model.gate import Finding
from buildkit.ops import acceptance, checklist, compile_all, coverage, plan, serving
from buildkit.ops.acceptance import Acceptance, AcceptanceGate
from buildkit.ops.catalogue import Catalogue
from buildkit.ops.checklist import DeviceOptions
from buildkit.ops.plan import GATES, AcceptancePlan, Files, Operators
from buildkit.verify import results


def accept(options: DeviceOptions, path: Path, only: Sequence[str], events: Events) -> Acceptance:
    wanted = [gate.upper() for gate in only] or list(GATES)
    agreed = plan.read(path, wanted)
    report = Acceptance()
    for gate, name in GATES.items():
        if gate not in wanted or any(earlier.status == "fail" for earlier in report.gates):
            report.gates.append(AcceptanceGate(gate, name, "not run"))
        else:
            report.gates.append(
                acceptance.conclude(gate, name, _check(gate, agreed, path, options, report, events))
            )
    report.accepted = all(gate.status == "pass" for gate in report.gates)
    return report


def _check(
    gate: str, agreed: AcceptancePlan, path: Path, options: DeviceOptions, report: Acceptance, events: Events
) -> list[Finding]:
    if gate == "G1" and agreed.devices:
        with checklist.opened(
            options, checklist.find_project(options, events), Catalogue(), events
        ) as device:
            return acceptance.devices(agreed.devices, device.machine)
    if gate == "G2" and agreed.operators:
        return _operators(agreed.operators, path, options, report, events)
    if gate == "G3" and (bounds := agreed.performance):
        return serving.performance(bounds, _runs(path, bounds.baseline), _runs(path, bounds.candidate))
    assert agreed.stability
    return serving.stability(agreed.stability, _runs(path, agreed.stability.results))


def _runs(path: Path, patterns: Files) -> list[serving.ServingRun]:
    return [
        serving.run_from(str(file), result)
        for file in plan.locate(path, patterns)
        for result in results.read(file)
    ]


def _operators(
    agreed: Operators, path: Path, options: DeviceOptions, report: Acceptance, events: Events
) -> list[Finding]:
    catalogue = Catalogue([*options.catalogues, *plan.locate(path, agreed.catalogue)])
    core = catalogue.select(agreed.core or ["core"])
    required = {entry.name for entry in core if agreed.core and entry.name in agreed.core}
    project = checklist.find_project(options, events)
    if project and agreed.compile:
        report.compile = compile_all.compile_all(options.request, agreed.targets, catalogue, events)
        findings = acceptance.compiled([entry.name for entry in core], report.compile)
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
    return findings + acceptance.operators(report.coverage, required)

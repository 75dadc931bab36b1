"""`ops accept`: the plan's four gates in order, up to the first that fails.

The last two judge a service's benchmark results: better than the baseline, and steady for days.
"""

import itertools
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from buildkit.base.errors import UsageError, some
from buildkit.base.events import Events
from buildkit.base.units import plural
from buildkit.measure.catalogue import Catalogue
from buildkit.measure.serving import read_results
from buildkit.model.gate import Finding
from buildkit.ops import checklist, compile_all, coverage, plan
from buildkit.ops.bench import DeviceOptions
from buildkit.ops.causes import CompileReport
from buildkit.ops.colours import COLOURS
from buildkit.ops.coverage import Coverage
from buildkit.ops.observations import Machine
from buildkit.ops.plan import GATES, Bound, Devices, Files, Operators, Performance, Stability, limits
from buildkit.project import schema

# A stream that was cut short counts as completed, so token totals are compared as well.
_TOKEN_SLACK = 0.05
_PERIODS = 4
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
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
    wanted = list(only or GATES)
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
    options = options._replace(dtype=options.dtype or agreed.dtype)
    with checklist.opened(options, project, catalogue, events) as device:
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


class ServingRun(msgspec.Struct, frozen=True):
    """One result of `vllm bench serve`."""

    file: str
    date: str
    duration: Amount
    num_prompts: int
    completed: int
    total_input_tokens: int
    total_output_tokens: int
    output_throughput: Amount
    failed: int = 0
    max_concurrency: int | None = None
    mean_ttft_ms: Amount | None = None
    median_ttft_ms: Amount | None = None
    p99_ttft_ms: Amount | None = None

    @property
    def end(self) -> datetime:
        """When the run was over, which is when vLLM takes the date."""
        try:
            return datetime.strptime(self.date, "%Y%m%d-%H%M%S")
        except ValueError:
            message = f"{self.file}: date {self.date!r}"
            raise UsageError("results", message, "Expected 20260131-235959.") from None

    @property
    def start(self) -> datetime:
        return self.end - timedelta(seconds=min(self.duration, 1e9))

    def ttft(self, statistic: str) -> float:
        value: float | None = getattr(self, f"{statistic}_ttft_ms")
        if not value:
            hint = "Benchmark with a tokenizer, and with that statistic among the percentiles."
            raise UsageError("results", f"{self.file} has no {statistic}_ttft_ms", hint)
        return value


Runs = Sequence[ServingRun]


def run_from(file: str, result: Mapping[str, Any]) -> ServingRun:
    hint = "Give the results of `vllm bench serve --save-result` for a generating model."
    return schema.convert_document({**result, "file": file}, ServingRun, file, "results", hint)


def _failures(runs: Runs) -> Iterator[Finding]:
    for run in runs:
        if run.failed or run.completed != run.num_prompts or not run.output_throughput or not run.completed:
            text = f"{run.file}: {run.completed} of {run.num_prompts} requests completed, {run.failed} failed"
            yield Finding("fail", text)


def performance(agreed: Performance, baseline: Runs, candidate: Runs) -> list[Finding]:
    findings = []
    for level in agreed.concurrency:
        old, new = ([run for run in runs if run.max_concurrency == level] for runs in (baseline, candidate))
        missing = [side for side, runs in (("baseline", old), ("candidate", new)) if not runs]
        found = [Finding("fail", f"no {side} result with --max-concurrency {level}") for side in missing]
        found = found or list(_failures(old + new)) or _unequal_work(old + new) or _gains(agreed, old, new)
        findings += _at_level(level, found)
    return findings


def _unequal_work(runs: Runs) -> list[Finding]:
    for key in ("num_prompts", "total_input_tokens", "total_output_tokens"):
        least, *_, most = sorted(runs, key=lambda run: getattr(run, key))
        if getattr(least, key) < getattr(most, key) * (1 - _TOKEN_SLACK):
            values = " but ".join(f"{getattr(run, key)} in {run.file}" for run in (least, most))
            return [Finding("fail", f"not the same work: {key} is {values} (try --ignore-eos)")]
    return []


def _gains(agreed: Performance, old: Runs, new: Runs) -> list[Finding]:
    """Judges the gains at one level, where several runs count by their median."""
    before, after = (statistics.median(run.ttft(agreed.ttft) for run in runs) for runs in (old, new))
    was, now = (statistics.median(run.output_throughput for run in runs) for runs in (old, new))
    ttft = f"{agreed.ttft} TTFT {before:.1f} → {after:.1f} ms"
    throughput = f"throughput {was:.1f} → {now:.1f} tokens/s"
    return [
        _within(ttft, 1 - after / before, agreed.ttft_down_percent, "down"),
        _within(throughput, now / was - 1, agreed.throughput_up_percent, "up"),
    ]


def _within(what: str, gain: float, bound: Bound, better: str) -> Finding:
    percent, (least, most) = round(100 * gain, 6), limits(bound)
    moved = better if percent >= 0 else {"up": "down", "down": "up"}[better]
    agreed = f"{least:g} to {most:g}%" if isinstance(bound, list) else f"at least {least:g}%"
    text = f"{what}, {moved} {abs(percent):.1f}% (agreed: {better} {agreed})"
    return Finding.that(least <= percent <= most, text)


def stability(agreed: Stability, results: Runs) -> list[Finding]:
    runs = sorted(results, key=lambda run: run.start)
    if not runs:
        return [Finding("fail", "there are no results")]
    ends = list(itertools.accumulate((run.end for run in runs), max))
    hours = (ends[-1] - runs[0].start) / timedelta(hours=1)
    text = f"{len(runs)} results span {hours:.4g} h (planned: {agreed.hours:g} h)"
    findings = [Finding.that(hours >= agreed.hours, text)]
    if gaps := [(run.start - end, run.file) for end, run in zip(ends, runs[1:], strict=False)]:
        gap, file = max(gaps)
        minutes, allowed = max(0.0, gap / timedelta(minutes=1)), agreed.max_gap_minutes
        text = f"the longest gap is {minutes:.1f} min, before {file} (allowed: {allowed:g} min)"
        findings.append(Finding.that(minutes <= allowed, text))
    if failures := list(_failures(runs)):
        return findings + failures
    findings.append(Finding("pass", f"all {sum(run.completed for run in runs)} requests completed"))
    for level in dict.fromkeys(run.max_concurrency for run in runs):
        series = [run for run in runs if run.max_concurrency == level]
        found = list(_cut_short(series)) or _decline(series, agreed.max_decline_percent)
        findings += _at_level(level or "unlimited", found)
    return findings


def _at_level(level: int | str, findings: list[Finding]) -> list[Finding]:
    return [Finding(status, f"concurrency {level}: {text}") for status, text, _ in findings]


def _cut_short(series: Runs) -> Iterator[Finding]:
    lengths = [run.total_output_tokens / run.completed for run in series]
    usual = statistics.median_high(lengths)
    for run, tokens in zip(series, lengths, strict=True):
        if tokens < usual * (1 - _TOKEN_SLACK):
            text = f"{run.file}: streams were cut short, at {tokens:.0f} tokens a request against {usual:.0f}"
            yield Finding("fail", text)


def _decline(series: Runs, allowed: float) -> list[Finding]:
    """Compares the first quarter with each later one, and with the last few runs, where a leak shows first."""
    if len(series) < 2:
        return [Finding("fail", "one result cannot show whether it declines")]
    count = min(_PERIODS, len(series))
    first, *later = (series[len(series) * n // count : len(series) * (n + 1) // count] for n in range(count))
    later.append(series[-min(3, len(later[-1])) :])
    was, *rates = (statistics.median(run.output_throughput for run in runs) for runs in (first, *later))
    before, *waits = (statistics.median(run.ttft("mean") for run in runs) for runs in (first, *later))
    changes = {
        f"throughput {was:.1f} tokens/s at first, {min(rates):.1f} at worst": 1 - min(rates) / was,
        f"mean TTFT {before:.1f} ms at first, {max(waits):.1f} at worst": max(waits) / before - 1,
    }
    limit = f"(allowed: {allowed:g}%)"
    return [
        Finding.that(100 * loss <= allowed, f"{what}: a decline of {max(0, loss):.1%} {limit}")
        for what, loss in changes.items()
    ]

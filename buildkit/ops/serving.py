"""The gates on a service's benchmark results: better than the baseline, and steady for days."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any

import msgspec

from buildkit.base.errors import UsageError
from buildkit.model.gate import Finding
from buildkit.ops.plan import Bound, Performance, Stability, limits
from buildkit.project import schema

# A stream that was cut short counts as completed, so token totals are compared as well.
_TOKEN_SLACK = 0.05
_PERIODS = 4
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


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

"""The gates on a service's benchmark results: better than the baseline, and steady for days."""

import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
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
        """vLLM takes the date when the run is over."""
        try:
            return datetime.strptime(self.date, "%Y%m%d-%H%M%S")
        except ValueError:
            raise UsageError(
                "results", f"{self.file}: date {self.date!r}", "Expected 20260131-235959."
            ) from None

    @property
    def start(self) -> datetime:
        return self.end - timedelta(seconds=min(self.duration, 1e9))

    def ttft(self, statistic: str) -> float:
        value: float | None = getattr(self, f"{statistic}_ttft_ms")
        if not value:
            hint = "Benchmark with a tokenizer, and with that statistic among the percentiles."
            raise UsageError("results", f"{self.file} has no {statistic}_ttft_ms", hint)
        return value


def run_from(file: str, result: Mapping[str, Any]) -> ServingRun:
    hint = "Give the results of `vllm bench serve --save-result` for a generating model."
    return schema.convert_document({**result, "file": file}, ServingRun, file, "results", hint)


def _failures(runs: Iterable[ServingRun]) -> list[Finding]:
    return [
        Finding(
            "fail",
            f"{run.file}: {run.completed} of {run.num_prompts} requests completed, {run.failed} failed",
        )
        for run in runs
        if run.failed or run.completed != run.num_prompts or not run.output_throughput or not run.completed
    ]


def performance(
    agreed: Performance, baseline: Sequence[ServingRun], candidate: Sequence[ServingRun]
) -> list[Finding]:
    findings = []
    for level in agreed.concurrency:
        old, new = ([run for run in runs if run.max_concurrency == level] for runs in (baseline, candidate))
        missing = [side for side, runs in (("baseline", old), ("candidate", new)) if not runs]
        found = [Finding("fail", f"no {side} result with --max-concurrency {level}") for side in missing]
        found = found or _failures(old + new) or _unequal_work(old + new) or _gains(agreed, old, new)
        findings += [Finding(status, f"concurrency {level}: {text}") for status, text, _ in found]
    return findings


def _unequal_work(runs: Sequence[ServingRun]) -> list[Finding]:
    for key in ("num_prompts", "total_input_tokens", "total_output_tokens"):
        least, *_, most = sorted(runs, key=lambda run: getattr(run, key))
        if getattr(least, key) < getattr(most, key) * (1 - _TOKEN_SLACK):
            values = " but ".join(f"{getattr(run, key)} in {run.file}" for run in (least, most))
            return [Finding("fail", f"not the same work: {key} is {values} (try --ignore-eos)")]
    return []


def _gains(agreed: Performance, old: Sequence[ServingRun], new: Sequence[ServingRun]) -> list[Finding]:
    """Several runs at one level count by their median."""
    before, after = (statistics.median(run.ttft(agreed.ttft) for run in runs) for runs in (old, new))
    was, now = (statistics.median(run.output_throughput for run in runs) for runs in (old, new))
    return [
        _within(
            f"{agreed.ttft} TTFT {before:.1f} → {after:.1f} ms",
            1 - after / before,
            agreed.ttft_down_percent,
            "down",
        ),
        _within(
            f"throughput {was:.1f} → {now:.1f} tokens/s", now / was - 1, agreed.throughput_up_percent, "up"
        ),
    ]


def _within(what: str, gain: float, bound: Bound, better: str) -> Finding:
    percent, (least, most) = round(100 * gain, 6), limits(bound)
    moved = better if percent >= 0 else {"up": "down", "down": "up"}[better]
    agreed = f"{least:g} to {most:g}%" if isinstance(bound, list) else f"at least {least:g}%"
    return Finding.that(
        least <= percent <= most, f"{what}, {moved} {abs(percent):.1f}% (agreed: {better} {agreed})"
    )


def stability(agreed: Stability, results: Sequence[ServingRun]) -> list[Finding]:
    runs = sorted(results, key=lambda run: run.start)
    if not runs:
        return [Finding("fail", "there are no results")]
    ends = list(itertools.accumulate((run.end for run in runs), max))
    hours = (ends[-1] - runs[0].start) / timedelta(hours=1)
    findings = [
        Finding.that(
            hours >= agreed.hours, f"{len(runs)} results span {hours:.4g} h (planned: {agreed.hours:g} h)"
        )
    ]
    if gaps := [(run.start - end, run.file) for end, run in zip(ends, runs[1:], strict=False)]:
        gap, file = max(gaps)
        minutes = max(0.0, gap / timedelta(minutes=1))
        text = (
            f"the longest gap is {minutes:.1f} min, before {file} (allowed: {agreed.max_gap_minutes:g} min)"
        )
        findings.append(Finding.that(minutes <= agreed.max_gap_minutes, text))
    if failures := _failures(runs):
        return findings + failures
    findings.append(Finding("pass", f"all {sum(run.completed for run in runs)} requests completed"))
    for level in dict.fromkeys(run.max_concurrency for run in runs):
        series = [run for run in runs if run.max_concurrency == level]
        found = _cut_short(series) or _decline(series, agreed.max_decline_percent)
        findings += [
            Finding(status, f"concurrency {level or 'unlimited'}: {text}") for status, text, _ in found
        ]
    return findings


def _cut_short(series: Sequence[ServingRun]) -> list[Finding]:
    usual = statistics.median_high(run.total_output_tokens / run.completed for run in series)
    return [
        Finding(
            "fail",
            f"{run.file}: streams were cut short, at {tokens:.0f} tokens a request against {usual:.0f}",
        )
        for run in series
        if (tokens := run.total_output_tokens / run.completed) < usual * (1 - _TOKEN_SLACK)
    ]


def _decline(series: Sequence[ServingRun], allowed: float) -> list[Finding]:
    """The first quarter against each later one, and against the last few runs, where a leak shows first."""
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
    return [
        Finding.that(
            100 * loss <= allowed, f"{what}: a decline of {max(0, loss):.1%} (allowed: {allowed:g}%)"
        )
        for what, loss in changes.items()
    ]

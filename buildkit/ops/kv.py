"""How much of a decode step goes to reading and writing the paged KV cache."""

import bisect
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from buildkit.base.errors import Failure, UsageError
from buildkit.measure.catalogue import Role
from buildkit.ops import colours, coverage
from buildkit.ops.bench import Bench
from buildkit.ops.colours import Peaks, Row
from buildkit.ops.observations import Machine, Outcome


class DecodeStep(msgspec.Struct, frozen=True):
    """One layer's decode step. `bandwidth` is that of the cache's reads and writes together."""

    context: int
    kv_share: float
    kv_bytes: float
    bandwidth: float
    peak_share: float | None
    read: Row
    write: Row
    rest: Row


class Measured(msgspec.Struct, frozen=True):
    machine: Machine
    dtype: str
    sizes: dict[str, int]
    peaks: Peaks
    lengths: list[DecodeStep]


def measure(bench: Bench, contexts: Sequence[int]) -> Measured:
    """Times a decode step at each length. One alone is taken with a quarter and a sixteenth of itself."""
    lengths = sorted(set(contexts) if len(contexts) > 1 else {max(1, contexts[0] // n) for n in (16, 4, 1)})
    peaks = coverage.measure(bench, bench.catalogue.with_role("bandwidth peak", "arithmetic peak")).peaks
    write = _fastest(bench, "kv write", peaks, tokens=bench.sizes["batch"])
    rest = _fastest(bench, "kv rest", peaks)
    steps = []
    for context in lengths:
        read = _fastest(bench, "kv read", peaks, context=context)
        seconds = (read.seconds or 0) + (write.seconds or 0)
        moved = (read.bytes or 0) + (write.bytes or 0)
        of_peak = moved / seconds / peaks.bandwidth if peaks.bandwidth else None
        share = seconds / (seconds + (rest.seconds or 0))
        steps.append(DecodeStep(context, share, moved, moved / seconds, of_peak, read, write, rest))
    return Measured(bench.machine, bench.dtype, bench.sizes, peaks, steps)


def _fastest(bench: Bench, role: Role, peaks: Peaks, **sizes: int) -> Row:
    """Of the operators for this part of the step, the fastest that gives the right result."""
    rows, warning = [], bench.catalogue.patterns["fallback"]
    for entry in bench.catalogue.with_role(role):
        if bench.obstacle(entry) or bench.spec(entry)["dtype"] != bench.dtype:
            continue
        seen = bench.run(entry, sizes=bench.sizes | sizes, strided=[])
        # A service replays its decode step as a graph, so the time to launch kernels from Python is left out.
        if seen.right and seen.kernel_seconds and not colours.fallback(seen, warning):
            seen.contiguous = Outcome("right", seconds=seen.kernel_seconds)
        if not bench.absence(entry, seen):
            rows.append(colours.judge(entry, seen, peaks, warning))
    for row in rows:
        if row.seconds is None:
            bench.events.warn(f"{row.name} is left out: {row.reason}")
    if timed := [row for row in rows if row.seconds]:
        return min(timed, key=lambda row: row.seconds or 0)
    hint = "See `buildkit ops coverage`. If memory ran out, lower --context or `--size batch=N`."
    raise Failure("no-operator", f"nothing on {bench.machine.device} can do the step's {role}", hint)


class Span(NamedTuple):
    """A complete event of a profiler trace, in microseconds."""

    category: str
    name: str
    start: float
    duration: float

    @property
    def end(self) -> float:
        return self.start + self.duration


class Traced(msgspec.Struct, frozen=True):
    """The cache's share of a trace's `kernels` or `operators`. Without vLLM's marks, `decode_steps` is None."""

    timed: str
    decode_steps: int | None
    seconds: float
    read_seconds: float
    write_seconds: float
    kv_share: float
    reads: dict[str, float]
    writes: dict[str, float]


def from_trace(spans: Iterable[Span], patterns: Mapping[str, re.Pattern[str]]) -> Traced:
    by_category: dict[str, list[Span]] = {}
    for span in spans:
        if span.category in ("kernel", "cpu_op") or patterns["step"].search(span.name):
            by_category.setdefault(span.category, []).append(span)
    on_device = "kernel" in by_category
    work = by_category.get("kernel" if on_device else "cpu_op", [])
    marks = by_category.get("gpu_user_annotation" if on_device else "user_annotation", [])
    steps = [mark for mark in marks if patterns["decode_step"].search(mark.name)]
    if marks and not steps:
        hint = "Profile requests with longer outputs."
        raise UsageError("trace", "the trace has no pure decode step", hint)
    if steps:
        work = _within(work, steps)
    is_read, is_write = patterns["kv_read"].search, patterns["kv_write"].search
    writes = _outermost(span for span in work if is_write(span.name))
    reads = _outermost(span for span in work if is_read(span.name) and not is_write(span.name))
    if not reads:
        message = f"none of the trace's {len(work)} kernels or operators is known to read a KV cache"
        hint = "Give the worker's trace, not the async_llm one; or name the attention kernel "
        raise UsageError("trace", message, f"{hint}in a catalogue's `[patterns] kv_read`.")
    # On a device, the share is of the time in which it is busy; on the CPU, of the step.
    whole = _covered(work if on_device else steps or work)
    return Traced(
        timed="kernels" if on_device else "operators",
        decode_steps=len(_outermost(steps)) or None,
        seconds=whole,
        read_seconds=_covered(reads),
        write_seconds=_covered(writes),
        kv_share=_covered(reads + writes) / whole if whole else 0,
        reads=_by_name(reads),
        writes=_by_name(writes),
    )


def _outermost(spans: Iterable[Span]) -> list[Span]:
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.duration)):
        if not kept or span.end > kept[-1].end:
            kept.append(span)
    return kept


def _within(spans: Iterable[Span], windows: Iterable[Span]) -> list[Span]:
    ordered = _outermost(windows)
    starts = [window.start for window in ordered]
    placed = ((span, bisect.bisect_right(starts, span.start)) for span in spans)
    return [span for span, at in placed if at and span.start < ordered[at - 1].end]


def _covered(spans: Iterable[Span]) -> float:
    """Seconds in which any of them runs, so that nested and parallel events count once."""
    total, end = 0.0, float("-inf")
    for span in _outermost(spans):
        total += span.end - max(span.start, end)
        end = span.end
    return total / 1e6


def _by_name(spans: Iterable[Span]) -> dict[str, float]:
    microseconds: Counter[str] = Counter()
    for span in spans:
        microseconds[span.name] += round(span.duration)
    return {name: total / 1e6 for name, total in microseconds.most_common()}

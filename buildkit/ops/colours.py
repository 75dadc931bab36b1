"""Turns what was observed of an operator into its colour and the reason for it."""

import math
import os
from collections.abc import Iterable
from re import Pattern
from typing import Literal

import msgspec

from buildkit.base.errors import some
from buildkit.base.units import size
from buildkit.measure.catalogue import Category, Recipe
from buildkit.ops.observations import Observation, Outcome, is_right

Colour = Literal["green", "yellow", "red"]
# A row's colour, status and reason.
Verdict = tuple[Colour, str, str]
COLOURS: tuple[Colour, ...] = ("green", "yellow", "red")
# The share of the roofline from which an operator is fast. A silent fallback costs about ten times.
FAST = 0.2
# Copying a strided input first costs two or three times; this is more than that.
_STRIDED_SLOWDOWN = 8.0
# Doubling the length doubles linear scratch memory and quadruples quadratic.
_QUADRATIC = 1.5
_VERBS = {"wrong": "wrong", "missing": "missing", "error": "fails", "crash": "crashes", "hang": "hangs"}
_STEPS = {"start": " on starting", "import": " on import", "recipe": " in its recipe"}


class Peaks(msgspec.Struct, frozen=True):
    """The best rates, in bytes or operations a second. One is None if no native, correct operator measured it."""

    bandwidth: float | None = None
    arithmetic: float | None = None
    link: float | None = None


class Row(msgspec.Struct):
    """One operator's result. `status` is the reason as one stable word."""

    name: str
    category: Category = "other"
    colour: Colour = "red"
    reason: str = ""
    status: str = ""
    dtype: str = ""
    registration: str = ""
    seconds: float | None = None
    bytes: float | None = None
    flops: float = 0
    efficiency: float | None = None
    bound: str = ""
    launches: int | None = None
    fused: bool | None = None
    kernels: list[str] = []
    scratch_bytes: int | None = None
    quadratic: bool | None = None
    contiguous: Outcome | None = None
    strided: Outcome | None = None
    inputs: list[str] = []
    output: str = ""

    @property
    def layout(self) -> str:
        """The layout to blame."""
        return "strided" if self.status == "layout" and is_right(self.contiguous) else "contiguous"


def fallback(seen: Observation, warning: Pattern[str]) -> str:
    if seen.fallbacks:
        return f"no kernel for {some(seen.fallbacks, 3)}, so the backend's catch-all runs it"
    if warning.search(seen.output):
        return "the backend warned that it runs on the CPU"
    return "its data goes to the CPU and back" if seen.through_host else ""


def peaks(measured: Iterable[tuple[Recipe, Observation]], warning: Pattern[str]) -> Peaks:
    best: dict[str, float] = {}
    for entry, seen in measured:
        kind = entry.role.removesuffix(" peak")
        if kind != entry.role and seen.contiguous and seen.contiguous.seconds and not fallback(seen, warning):
            work = seen.flops if kind == "arithmetic" else seen.bytes or 0
            best[kind] = max(best.get(kind, 0), work / seen.contiguous.seconds)
    return Peaks(**{kind: rate for kind, rate in best.items() if rate})


def judge(entry: Recipe, seen: Observation, peaks: Peaks, warning: Pattern[str], fast: float = FAST) -> Row:
    row = Row(entry.name, entry.category, registration=seen.registration, bytes=seen.bytes, flops=seen.flops)
    row.contiguous = seen.death if seen.death and seen.step == "contiguous" else seen.contiguous
    row.strided = seen.death if seen.death and seen.step == "strided" else seen.strided
    if seen.right:
        _add_measures(row, entry, seen, peaks)
    fault = _broken(row, entry, seen) or _second_best(row, entry, seen, warning, fast)
    row.colour, row.status, row.reason = fault or _speed(row, entry, seen, fast)
    row.inputs = seen.strided_inputs if row.status == "layout" and seen.right else seen.contiguous_inputs
    row.output = seen.output[-2000:].strip() if row.colour == "red" else ""
    return row


def _add_measures(row: Row, entry: Recipe, seen: Observation, peaks: Peaks) -> None:
    row.seconds = seen.contiguous.seconds if seen.contiguous else None
    # Where the profiler sees no device, each operator that is not taken apart counts as one launch.
    row.kernels = seen.kernels or seen.reached
    if row.kernels:
        row.launches, row.fused = len(row.kernels), len(row.kernels) <= entry.launches
    row.scratch_bytes = seen.scratch
    if seen.scratch is not None and seen.half_scratch is not None:
        row.quadratic = _spills(seen) and seen.scratch > seen.half_scratch * 2**_QUADRATIC
    needs = {"link" if entry.group else "bandwidth": seen.bytes or 0, "arithmetic": seen.flops}
    least = {kind: work / (getattr(peaks, kind) or math.inf) for kind, work in needs.items() if work}
    if least and row.seconds:
        # A peak that is unknown gives a time of 0, and leaves the speed unproven.
        unknown = [kind for kind, seconds in least.items() if not seconds]
        row.bound = unknown[0] if unknown else max(least, key=least.__getitem__)
        row.efficiency = least[row.bound] / row.seconds or None


def _spills(seen: Observation) -> bool:
    """Whether the intermediates are of the order of the data, rather than a tile or a few statistics."""
    return (seen.scratch or 0) > (seen.bytes or math.inf) / 4


def _broken(row: Row, entry: Recipe, seen: Observation) -> Verdict | None:
    if seen.registration == "undefined":
        if seen.import_error:
            return "red", "missing", f"missing: its extension does not load: {seen.import_error}"
        loaded = some(map(os.path.basename, seen.loaded)) or "what is imported"
        return "red", "missing", f"missing: {loaded} does not define it"
    if seen.death and seen.step != "strided":
        verb = _VERBS[seen.death.status] + _STEPS.get(seen.step, "")
        return "red", seen.death.status, f"{verb}: {seen.death.detail}"
    if row.contiguous is None:
        has_no_group = seen.step == "start" and entry.group
        what = "the process group cannot start" if has_no_group else "it cannot be set up"
        return "red", "error", f"fails: {what}: {seen.error}"
    if not seen.right:
        verb, detail = _VERBS[row.contiguous.status], row.contiguous.detail
        if is_right(row.strided):
            return "red", "layout", f"layout mismatch: only strided inputs work; {verb}: {detail}"
        both = " in both layouts" if row.strided else ""
        return "red", row.contiguous.status, f"{verb}{both}: {detail}"
    if row.strided and not is_right(row.strided) and not entry.contiguous_only:
        # A refusal is safe, and costs the caller a copy; anything else is a trap.
        refused = row.strided.status in ("error", "missing") and seen.healthy
        what = "refuses strided ones" if refused else f"{_VERBS[row.strided.status]} on strided ones"
        reason = f"layout mismatch: right on contiguous inputs, {what}: {row.strided.detail}"
        return "yellow" if refused else "red", "layout", reason
    return None


def _second_best(
    row: Row, entry: Recipe, seen: Observation, warning: Pattern[str], fast: float
) -> Verdict | None:
    share = f"; {_share(row)}" if row.efficiency else ""
    if how := fallback(seen, warning):
        return "yellow", "fallback", f"fallback: {how}{share}"
    scratch = size(seen.scratch or 0)
    if row.quadratic:
        how = f"it writes {scratch} of intermediates that grow with the square of the {entry.grows}"
        return "yellow", "fallback", f"fallback: not fused, {how}{share}"
    if seen.registration == "math kernel" and len(seen.reached) > entry.launches and _spills(seen):
        how = f"torch composes it of {len(seen.reached)} operators, with {scratch} between them"
        return "yellow", "fallback", f"fallback: not fused, {how}{share}"
    if row.strided and row.strided.seconds and row.seconds and row.efficiency and not entry.contiguous_only:
        slowdown = row.strided.seconds / row.seconds
        if slowdown > _STRIDED_SLOWDOWN and row.efficiency / slowdown < fast <= row.efficiency:
            reason = f"layout mismatch: {slowdown:.0f} times slower on strided inputs{share}"
            return "yellow", "layout", reason
    return None


def _speed(row: Row, entry: Recipe, seen: Observation, fast: float) -> Verdict:
    if seen.bytes is None or (seen.unmeasured and seen.step != "profile"):
        return "yellow", "unproven", f"right, but it could not be measured: {seen.unmeasured}"
    if not row.bound:
        return "green", "native", "native; it moves too little data for its speed to be judged"
    if row.efficiency is None:
        reason = f"right, but its speed is unproven: no {row.bound} peak could be measured"
        return "yellow", "unproven", reason
    unfused = f", in {row.launches} launches" if row.fused is False else ""
    if row.efficiency < fast:
        return "yellow", "slow", f"slow: {_share(row)}{unfused}"
    sets = ", which it sets" if entry.role.endswith("peak") and math.isclose(row.efficiency, 1) else ""
    return "green", "fast", f"native and fast: {_share(row)}{sets}{unfused}"


def _share(row: Row) -> str:
    # Rounded down, so that 19.9% is not shown as the 20% that it missed.
    percent = math.floor((row.efficiency or 0) * 1000 + 1e-6) / 10
    return f"{int(percent) if percent >= 10 else percent}% of the {row.bound} peak"

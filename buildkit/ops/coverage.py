"""Runs operators on a bench, colours them against the peaks of the same run, and compares two reports."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from buildkit.measure.catalogue import CATEGORIES, Category, Recipe
from buildkit.ops import colours
from buildkit.ops.bench import Bench
from buildkit.ops.colours import COLOURS, Peaks, Row
from buildkit.ops.observations import Machine, Observation
from buildkit.project import schema

# A share of the roofline that moves by less than this factor may be the machine's noise.
_NOISE = 1.5
# Within one colour, a change of time is worth a line from this factor on.
NOTABLE = 1.25


class NotRun(msgspec.Struct, frozen=True):
    name: str
    category: Category
    reason: str


class Coverage(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    machine: Machine | None = None
    dtype: str = ""
    sizes: dict[str, int] = {}
    ranks: int = 0
    backend: str = ""
    fast: float = colours.FAST
    peaks: Peaks = Peaks()
    ops: list[Row]
    not_run: list[NotRun] = []


def measure(bench: Bench, entries: Sequence[Recipe], required: Collection[str] = ()) -> Coverage:
    """Runs and colours the entries. One in `required` is red if it does not exist, even if by design."""
    warning = bench.catalogue.patterns["fallback"]
    yardsticks = bench.catalogue.with_role("bandwidth peak")
    if any(entry.flops != "0" for entry in entries):
        yardsticks += bench.catalogue.with_role("arithmetic peak")
    if any(entry.group for entry in entries):
        yardsticks += bench.catalogue.with_role("link peak")
    observed: dict[str, tuple[Recipe, Observation]] = {}
    for entry in sorted([*yardsticks, *entries], key=lambda entry: entry.group):
        if entry.name not in observed and not _obstacle(bench, entry):
            observed[entry.name] = entry, bench.run(entry)
    report = Coverage(
        machine=bench.machine,
        dtype=bench.dtype,
        sizes=bench.sizes,
        ranks=bench.ranks,
        backend=bench.backend,
        fast=bench.options.fast,
        peaks=colours.peaks(observed.values(), warning),
        ops=[],
    )
    for entry in sorted(entries, key=lambda entry: CATEGORIES.index(entry.category)):
        reason = _obstacle(bench, entry)
        if not reason and entry.name not in required:
            reason = bench.absence(*observed[entry.name])
        if reason:
            report.not_run.append(NotRun(entry.name, entry.category, reason))
            continue
        row = colours.judge(*observed[entry.name], report.peaks, warning, report.fast)
        row.dtype = bench.spec(entry)["dtype"]
        if entry.group and row.colour != "red":
            _qualify_collective(row, bench)
        report.ops.append(row)
    return report


def _obstacle(bench: Bench, entry: Recipe) -> str:
    if entry.group and bench.ranks < 2 and (entry.role or entry.namespace != "c10d"):
        return "it needs two devices"
    return bench.obstacle(entry)


def _qualify_collective(row: Row, bench: Bench) -> None:
    if bench.ranks < 2:
        row.colour, row.status = "yellow", "unproven"
        row.reason = f"right in a {bench.backend} group of one, which moves nothing: proof needs two devices"
    elif bench.backend == "gloo" and bench.machine.key != "CPU" and row.name.startswith("c10d::"):
        row.colour, row.status, row.reason = "yellow", "fallback", "fallback: gloo sends it through the CPU"


class ColourChange(msgspec.Struct, frozen=True):
    """What became of an operator. `before` and `after` are colours, or `absent`. Only `broke` is a regression."""

    name: str
    kind: Literal["broke", "fixed", "new", "slower", "faster", "borderline"]
    before: str
    after: str
    reason: str


def read_report(path: Path) -> Coverage:
    hint = "Give a file written by `buildkit ops coverage --json`."
    return schema.convert_document(schema.read_json(path, "report"), Coverage, str(path), "report", hint)


def comparable(old: Coverage, new: Coverage) -> bool:
    return (old.dtype, old.sizes) == (new.dtype, new.sizes)


def changes(old: Coverage, new: Coverage, asked: Collection[str] | None) -> list[ColourChange]:
    """How two reports differ, regressions first. An operator that is gone counts, unless it was not `asked` for."""
    before, after = {row.name: row for row in old.ops}, {row.name: row for row in new.ops}
    each = (_change(before.get(row.name), row, old.fast, comparable(old, new)) for row in new.ops)
    found = [change for change in each if change]
    reasons = {skipped.name: skipped.reason for skipped in new.not_run}
    for name, row in before.items():
        if name not in after and row.colour != "red" and (asked is None or name in asked):
            reason = reasons.get(name, "it is not in this run's catalogue")
            found.append(ColourChange(name, "broke", row.colour, "absent", reason))
    return sorted(found, key=lambda change: change.kind != "broke")


def _change(old: Row | None, new: Row, fast: float, same_work: bool) -> ColourChange | None:
    if old is None:
        return ColourChange(new.name, "new", "absent", new.colour, new.reason)
    if old.colour != new.colour:
        if {old.status, new.status} == {"fast", "slow"} and old.efficiency and new.efficiency:
            low, high = sorted([old.efficiency, new.efficiency])
            if low < fast <= high < low * _NOISE:
                return ColourChange(new.name, "borderline", old.colour, new.colour, new.reason)
        worse = COLOURS.index(new.colour) > COLOURS.index(old.colour)
        return ColourChange(new.name, "broke" if worse else "fixed", old.colour, new.colour, new.reason)
    if (old.status, new.status) == ("slow", "fallback"):
        return ColourChange(new.name, "broke", old.colour, new.colour, new.reason)
    if same_work and old.seconds and new.seconds:
        ratio = new.seconds / old.seconds
        if max(ratio, 1 / ratio) >= NOTABLE:
            reason = f"takes {ratio:.2g} times as long: {old.seconds * 1e6:.1f} → {new.seconds * 1e6:.1f} µs"
            return ColourChange(new.name, "slower" if ratio > 1 else "faster", old.colour, new.colour, reason)
    return None

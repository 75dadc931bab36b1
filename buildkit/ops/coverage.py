"""Runs operators on a bench and colours them against the peaks of the same run."""

from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from buildkit.ops import colours
from buildkit.ops.bench import Bench
from buildkit.ops.catalogue import CATEGORIES, Category, Recipe
from buildkit.ops.colours import Peaks, Row
from buildkit.ops.observations import Machine, Observation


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
    """An operator in `required` is red if it does not exist, even where that could be by design."""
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
        fast=bench.settings.fast,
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

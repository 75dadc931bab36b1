"""The numbers that a benchmark printed or wrote as JSON."""

import json
import math
import re
import statistics
from collections.abc import Iterator
from typing import Any

_MOST = 500
_START = re.compile(r"^[ \t]*(?=[{\[])|(?=\{\")", re.MULTILINE)
_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}
_MORE = re.compile(
    r"(?i)throughput|per_?s|/s\b|flops|bandwidth|speed|[gmqtf]b?ps\b|(^|[\W_])(ops|rate|score|gb_?s)\b"
)
_LESS = re.compile(r"(?i)time|latency|duration|elapsed|sec|(^|[\W_])[mun]?s\b")


def read(text: str) -> dict[str, float]:
    """Of every JSON value in it that is an object, or begins a line. A name that comes again gives its median."""
    found: dict[str, list[float]] = {}
    position = 0
    while start := _START.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, start.end())
        except (ValueError, RecursionError):
            position = start.end() + 1
            continue
        for name, number in _numbers(value, ""):
            found.setdefault(name, []).append(number)
    return {name: statistics.median(numbers) for name, numbers in list(found.items())[:_MOST]}


def is_more_better(name: str) -> bool | None:
    """None if the name does not say."""
    last = name.rpartition(".")[2]
    return True if _MORE.search(last) else False if _LESS.search(last) else None


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if (
        isinstance(value, dict)
        and isinstance(value.get("benchmarks"), list)
        and {"context", "machine_info"} & set(value)
    ):
        yield from _of_a_framework(value["benchmarks"])
    elif isinstance(value, dict):
        label = value["name"] if isinstance(value.get("name"), str) else ""
        for key, inner in value.items():
            yield from _numbers(inner, ".".join(filter(None, [name, label, key])))
    elif isinstance(value, list):
        for number, inner in enumerate(value):
            # A list of numbers is samples of one thing.
            is_unnamed = isinstance(inner, dict) and not isinstance(inner.get("name"), str)
            yield from _numbers(inner, f"{name}[{number}]" if is_unnamed else name)
    elif name and type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value):
        yield name, float(value)


def _of_a_framework(entries: list[Any]) -> Iterator[tuple[str, float]]:
    """pytest-benchmark's medians, and Google Benchmark's wall times."""
    for entry in (each for each in entries if isinstance(each, dict)):
        if isinstance(entry.get("stats"), dict):
            yield from _numbers(entry["stats"].get("median"), f"{entry.get('name')}.median_s")
        elif entry.get("aggregate_name", "median") == "median" and not entry.get("error_occurred"):
            scale = _NANOSECONDS.get(str(entry.get("time_unit")), 1)
            for name, number in _numbers(
                entry.get("real_time"), f"{entry.get('run_name', entry.get('name'))}.real_ns"
            ):
                yield name, number * scale

"""The numbers that a benchmark printed or wrote as JSON, and which way each is better."""

import json
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.base import units
from buildkit.base.errors import UsageError

_MOST_BYTES = 32_000_000
_MOST, _BLOCK = 500, 1 << 22
_START = re.compile(r"^[ \t]*(?=[{\[])|(?=\{\")", re.MULTILINE)
_MEANT_AS_JSON = re.compile(r"""[\[\s]*\{\s*(//|/\*|#|["'“‘]?\w[\w ./-]*["'”’]?\s*:)""")
# A line that cannot be part of a JSON value.
_LOG_LINE = re.compile(
    rb"""^(?![ \t]*(?:["\]]|\[[ \t]*(?:[\["\r\n]|[-+.\de, ]+[\]\r\n])"""
    rb"""|[-+.\de, ]+\]?,?\r?$|true|false|null))[^{}\n]*\n""",
    re.MULTILINE,
)
_PLAIN_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}
_TIME_UNITS = {"s", "ms", "us", "µs", "ns", "cycles"}
_TIME_UNITS |= {"sec", "secs", "second", "seconds", "millis", "micros", "nanos"}
_TIMES = {"time", "latency", "duration", "elapsed", "runtime"}
_RATES = {"throughput", "bandwidth", "speedup", "gflops", "tflops", "qps", "fps", "tps", "gbps", "mbps"}
# With one of these, a name is that of a moment, of a spread or of a setting.
_NO_RESULT = {"timestamp", "date", "at", "start", "started", "end", "ended", "created", "epoch", "unix"}
_NO_RESULT |= {"std", "stddev", "stdev", "var", "variance", "timeout", "limit", "warmup"}
_SPACE = re.compile(r"\s*")


class Figures(NamedTuple):
    numbers: dict[str, float]
    # What looks like a figure and could not be read, in words.
    unread: list[str]


class Metric(NamedTuple):
    name: str
    # None if that is not known.
    is_more_better: bool | None

    @classmethod
    def parse(cls, word: str) -> "Metric":
        """Reads NAME, NAME:min or NAME:max."""
        name, _, way = word.rpartition(":")
        return cls(name, way == "max") if way in ("min", "max") else cls(word, is_more_better(word))


def of_output(path: Path) -> Figures:
    """The figures in what a command has printed, which may be far more than fits in memory."""
    kept, rest = bytearray(), b""
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            lines, end, rest = (rest + block).rpartition(b"\n")
            kept += _LOG_LINE.sub(b"", lines + end)
            rest = rest if len(rest) < _BLOCK or b"{" in rest else b""
            if len(kept) + len(rest) > _MOST_BYTES:
                raise _too_much("what the benchmark prints")
    return read((kept + rest).decode(errors="replace"))


def of_file(path: Path) -> Figures:
    """The figures in a file, the whole of which must be JSON."""
    if path.stat().st_size > _MOST_BYTES:
        raise _too_much(str(path))
    try:
        values = list(json_values(path.read_text("utf-8-sig"), object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        message = f"{path} is not JSON in UTF-8: {error}"
        raise UsageError("results", message, "Have the benchmark write that.") from None
    return _figures(values, [])


def json_values(text: str, **options: Any) -> Iterator[Any]:
    """Decodes a text that is one JSON value, or one after another."""
    position = len(text) - len(text.lstrip())
    while True:
        value, end = json.JSONDecoder(**options).raw_decode(text, position)
        yield value
        position = space.end() if (space := _SPACE.match(text, end)) else end
        if position == len(text):
            return


def read(text: str) -> Figures:
    """The figures in every JSON value of a text that is an object, or begins a line."""
    values, unread, position = [], [], 0
    while start := _START.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, start.end())
            values.append(value)
        except (ValueError, RecursionError) as error:
            position = start.end() + 1
            if _MEANT_AS_JSON.match(text, start.end()):
                line = text[start.end() : start.end() + 60].partition("\n")[0]
                cause = getattr(error, "msg", "it is nested too deeply")
                unread.append(f"`{line}` starts no valid JSON: {cause}")
    return _figures(values, unread)


def is_more_better(name: str) -> bool | None:
    """Which way a figure is better; None unless its name leaves no doubt."""
    words = _words(name.rpartition(".")[2])
    if _NO_RESULT.intersection(words):
        return None
    at = words.index("per") if "per" in words else len(words)
    above, below = set(words[:at]), set(words[at + 1 :])
    if below & _TIME_UNITS:
        return None if above & (_TIME_UNITS | _TIMES) else True
    # `gb_s` is a rate, and `total_s` a time.
    is_time = bool(above & (_TIMES | _TIME_UNITS - {"s"})) or words[-2:] in (["median", "s"], ["mean", "s"])
    is_rate = bool(above & _RATES)
    return None if is_time == is_rate else is_rate


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).replace("/", " per ")
    return re.findall(r"[^\W_]+", spaced.lower())


def _figures(values: list[Any], unread: list[str]) -> Figures:
    """Names the numbers. A name that comes again gives its median, unless the objects are about different things."""
    found: dict[str, list[float]] = {}
    for label, value in zip(_labels(values), values, strict=True):
        for name, leaf in _leaves(value, label):
            number = float(leaf) if isinstance(leaf, str) and _PLAIN_NUMBER.fullmatch(leaf) else leaf
            if type(number) in (int, float) and abs(number) < 1e300:  # Not a bool, NaN or infinity.
                found.setdefault(name, []).append(float(number))
            elif is_more_better(name) is not None:
                unread.append(f"{name} is {json.dumps(leaf)[:40]}, which is no number")
    return Figures({name: statistics.median(found[name]) for name in list(found)[:_MOST]}, unread)


def _labels(values: list[Any]) -> list[str]:
    """For each object, the texts and whole numbers in which it differs from those with the same keys: `M=4096`."""
    tables = (value if isinstance(value, dict) else {} for value in values)
    objects = [{key: _whole(value) for key, value in table.items()} for table in tables]
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for each in objects:
        alike.setdefault(tuple(sorted(each)), []).append(each)
    telling = {}
    for keys, group in alike.items():
        labels = (key for key in keys if all(_may_be_a_label(key, each[key]) for each in group))
        telling[keys] = [key for key in labels if any(each[key] != group[0][key] for each in group)]
    return [",".join(f"{key}={each[key]}" for key in telling[tuple(sorted(each))]) for each in objects]


def _whole(value: Any) -> Any:
    """Turns a whole float into an int, as a table's writer may spell 4096 as 4096.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _may_be_a_label(key: str, value: Any) -> bool:
    is_text = isinstance(value, str) and not ("." in value and _PLAIN_NUMBER.fullmatch(value))
    is_shape = isinstance(value, list) and all(isinstance(each, int) for each in value)
    is_result = is_more_better(key) is not None or _NO_RESULT.intersection(_words(key))
    return (is_text or is_shape or isinstance(value, int)) and key != "name" and not is_result


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    has_benchmarks = isinstance(value, dict) and isinstance(value.get("benchmarks"), list)
    if has_benchmarks and {"context", "machine_info"} & set(value):
        yield from _of_a_framework(value["benchmarks"])
    elif isinstance(value, dict):
        label = value["name"] if isinstance(value.get("name"), str) else ""
        for key, inner in value.items():
            yield from _leaves(inner, ".".join(filter(None, [name, label, key])))
    elif isinstance(value, list):
        # A list of numbers is samples of one thing.
        for number, (label, inner) in enumerate(zip(_labels(value), value, strict=True)):
            if not isinstance(inner, dict):
                yield from _leaves(inner, name)
            elif label or isinstance(inner.get("name"), str):
                yield from _leaves(inner, ".".join(filter(None, [name, label])))
            else:
                yield from _leaves(inner, f"{name}[{number}]")
    elif name:
        yield name, value


def _of_a_framework(entries: list[Any]) -> Iterator[tuple[str, Any]]:
    """pytest-benchmark's medians, and Google Benchmark's wall times."""
    for entry in (each for each in entries if isinstance(each, dict)):
        if isinstance(entry.get("stats"), dict):
            yield f"{entry.get('name')}.median_s", entry["stats"].get("median")
        elif entry.get("aggregate_name", "median") == "median" and not entry.get("error_occurred"):
            time, scale = entry.get("real_time"), _NANOSECONDS.get(str(entry.get("time_unit", "ns")))
            is_number = scale and _PLAIN_NUMBER.fullmatch(str(time))
            name = f"{entry.get('run_name', entry.get('name'))}.real_ns"
            yield name, float(time) * scale if is_number else f"{time} {entry.get('time_unit')}"  # type: ignore[arg-type,operator]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError("an object has one key twice")
    return table


def _too_much(what: str) -> UsageError:
    return UsageError("limit", f"{what} has over {units.size(_MOST_BYTES)} of JSON", "Have it write less.")

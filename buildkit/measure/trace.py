"""Streams a torch profiler trace, and ties each kernel launch to the op call that made it."""

import functools
import itertools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson  # type: ignore[import-untyped]
import msgspec

from buildkit.base.errors import UsageError
from buildkit.measure import evidence

_BLOCK = 1 << 20
_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_NAME = re.compile(rb'("name": ")([^\n]*?)(", "pid")')
_ESCAPE = re.compile(rb'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_NO_NUMBER = re.compile(rb'(":|[,\[])( *)-?(?:inf|nan|Infinity|NaN)(?= *[,\]}])')
_HUGE = re.compile(rb'(": *-?\d{19,})(?= *[,}])')
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds"\s*:\s*(\d+)')
_HINT = "Give a whole trace from torch.profiler, as .json or .json.gz."
# Smaller times, in microseconds, count from a base that the trace does not state: this is the year 2001.
_EARLIEST_DATE = 1e15


class TraceEvent(msgspec.Struct):
    """A complete event. Times are microseconds."""

    name: str
    ts: float
    cat: str = ""
    dur: float = 0
    pid: int | str = 0
    tid: int | str = 0
    args: dict[str, Any] = {}


class Call(NamedTuple):
    """An op with the shapes and types of its tensors; None if shapes were not recorded."""

    op: str
    tensors: tuple[tuple[str, str], ...] | None

    def __str__(self) -> str:
        if self.tensors is None:
            return self.op
        return f"{self.op}({', '.join(kind + dims for kind, dims in self.tensors)})"


class Summary(NamedTuple):
    """What one or more traces count."""

    calls: Counter[Call]
    kernels: Counter[str]
    # Of the wanted kernels: launches by the op call that made them, which a graph replay lacks.
    launches: Counter[tuple[str, Call | None]]
    # Calls that launched a wanted kernel.
    selected: Counter[Call]


def events(path: Path) -> Iterator[TraceEvent]:
    """The trace's events. It is read as it is, which is quicker, and mended from the first fault on."""
    count = 0
    for mend in (False, True):
        with evidence.opened(path) as stream:
            items = ijson.items(_Mended(stream) if mend else stream, "traceEvents.item", use_float=True)
            try:
                for item in itertools.islice(items, count, None):
                    if isinstance(item, dict) and item.get("ph") == "X" and item.get("ts", 0) is not None:
                        yield msgspec.convert(item | {"dur": item.get("dur") or 0}, TraceEvent, strict=False)
                    count += 1
                return
            except (ijson.JSONError, msgspec.ValidationError, UnicodeDecodeError) as error:
                cause = str(error).splitlines()[0]
    raise UsageError("evidence", f"{path} is no whole profiler trace: {cause}", _HINT)


class _Mended:
    """Makes JSON of what torch's profiler writes: it copies names and values into its output unchecked."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._rest = stream, b""

    def read(self, size: int) -> bytes:
        """A block that ends with an object, so that no token is cut. The parser takes any length."""
        while size and (more := self._stream.read(_BLOCK)):
            whole, end, self._rest = (self._rest + more).rpartition(b"}")
            if end:
                return _mend(whole + end)
        block, self._rest = (self._rest, b"") if size else (b"", self._rest)
        return _mend(block)


def _mend(block: bytes) -> bytes:
    block = _NAME.sub(lambda name: name[1] + re.sub(rb'\\?"', b"'", name[2]) + name[3], block)
    block = _ESCAPE.sub(lambda escape: escape[1] or b"/", block.translate(_CONTROLS))
    block = _HUGE.sub(rb"\1.0", _NO_NUMBER.sub(rb"\1\2null", block))
    return block.decode(errors="replace").encode()


class _Numbers:
    """A map between counters at eight bytes an entry: a trace has millions of calls."""

    def __init__(self) -> None:
        self._pages: dict[int, array[int]] = defaultdict(lambda: array("Q", bytes(8 << 6)))

    def __setitem__(self, key: int, value: int) -> None:
        self._pages[key >> 6][key & 63] = value

    def __getitem__(self, key: int) -> int:
        return self._pages[key >> 6][key & 63] if key >> 6 in self._pages else 0


def add_to(summary: Summary, path: Path, is_wanted: Callable[[str], bool]) -> float | None:
    """Counts a trace into `summary`. Returns when it started, in seconds since the epoch, if it says."""
    numbered: dict[Call, int] = {}
    call_of, origin_of = _Numbers(), _Numbers()
    # Per wanted kernel, each launch's op id and correlation id: events come in no set order.
    pending: dict[str, array[int]] = defaultdict(lambda: array("Q"))
    is_wanted, earliest = functools.cache(is_wanted), float("inf")
    for event in events(path):
        earliest = min(earliest, event.ts)
        origin, correlation = _number(event, "External id"), _number(event, "correlation")
        if event.cat == "cpu_op":
            call = _call(event)
            summary.calls[call] += 1
            call_of[origin] = numbered.setdefault(call, len(numbered) + 1) if origin else 0
        elif event.cat.lower() == "kernel":
            summary.kernels[event.name] += 1
            if is_wanted(event.name):
                pending[event.name].extend((origin, correlation))
        elif correlation and origin:
            origin_of[correlation] = origin

    calls, counted = [None, *numbered], _Numbers()
    for name, ids in pending.items():
        for origin, correlation in zip(ids[::2], ids[1::2], strict=True):
            origin = origin or origin_of[correlation]
            maker = calls[call_of[origin]]
            summary.launches[name, maker] += 1
            if maker and not counted[origin]:
                counted[origin] = 1
                summary.selected[maker] += 1
    return _date(path, earliest)


def _number(event: TraceEvent, key: str) -> int:
    value = event.args.get(key)
    return value if isinstance(value, int) and 0 < value < 1 << 63 else 0


def _call(event: TraceEvent) -> Call:
    dims, kinds = event.args.get("Input Dims"), event.args.get("Input type")
    if not isinstance(dims, list) or not isinstance(kinds, list):
        return Call(event.name, None)
    tensors = tuple((str(kind), str(each)) for kind, each in zip(kinds, dims, strict=False) if each)
    return Call(event.name, tensors)


def _date(path: Path, earliest: float) -> float | None:
    with evidence.opened(path) as stream:
        base = _BASE_TIME.search(stream.read(_BLOCK))
    microseconds = earliest + (int(base[1][:19]) / 1000 if base else 0)
    return microseconds / 1e6 if _EARLIEST_DATE < microseconds < 100 * _EARLIEST_DATE else None

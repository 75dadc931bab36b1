"""Recorded calls, and what replaying them on two builds showed. Both are stored: see docs/storage.md."""

from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import Meta, Struct

# From the best to the worst.
Result = Literal["same", "close", "unproven", "wrong", "stray", "crash"]
RESULTS: tuple[Result, ...] = get_args(Result)
_MOST_SHOWN = 120
Count = Annotated[int, Meta(ge=0)]


class ReplayOptions(NamedTuple):
    # A recording, or an operator of the catalogue. With none, the latest recording, or else the catalogue.
    calls: str | None = None
    cache: Literal["warm", "cold"] = "warm"
    device: str = ""
    timeout: float = 60
    # Patterns for the ops to replay, if not all; and by how many percent B may be slower.
    ops: tuple[str, ...] = ()
    max_slowdown: float | None = None


def name_of(build: int | None) -> str:
    return "the draft" if build is None else f"build {build}"


class StoredSpan(Struct, frozen=True):
    """The bytes that a call's tensors cover of one storage. `file` is their SHA-256."""

    device: str
    size: Count
    alignment: Count
    file: Annotated[str, Meta(pattern="^([0-9a-f]{64})?$")] = ""
    # The file's size. If that is less than `size`, it holds a sample of the rows, which is repeated.
    period: Count = 0


class Call(Struct, frozen=True):
    op: str
    # By name. A tensor is its shape, strides, dtype, span and offset.
    arguments: dict[str, Any]
    spans: list[StoredSpan]
    count: int = 1
    # Why it has no data, if so.
    lacks: str = ""
    # How many of the calls came before the first with real data. They have no weight in a timing.
    dummies: Count = 0
    # Of a function: how many arguments had no name, and whether it was found by the Triton kernel that it launches.
    positional: Count = 0
    is_launcher: bool = False
    # The recorded function that has made this one's calls, if any.
    inside: str = ""

    @property
    def is_function(self) -> bool:
        """Whether `op` is a function's name, as in `package.module:name`, and not a torch op's."""
        return self.op.count(":") == 1

    @property
    def in_words(self) -> str:
        return ", ".join(f"{name}={_in_words(value)}" for name, value in self.arguments.items())


def _in_words(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_in_words, value))}]"
    if not isinstance(value, dict):
        return repr(value)[:_MOST_SHOWN]
    if "box" in value:
        items = value["items"]
        return _in_words(items[0]) if len(items) == 1 else value["box"] + _in_words(items)[:_MOST_SHOWN]
    if "shape" not in value:
        return str(next(iter(value.values()), ""))
    size, is_dense = 1, True
    for length, stride in zip(reversed(value["shape"]), reversed(value["strides"]), strict=True):
        size, is_dense = size * length, is_dense and (stride == size or length == 1)
    return f"{value['dtype']}{value['shape']}" + ("" if is_dense else f" strides {value['strides']}")


class Share(Struct, frozen=True):
    """The part of the device's time that one op has spent in one kernel, with all its instances."""

    # None for time that no replay can judge, and for a call that runs on the host.
    op: str | None
    kernel: str | None
    # As FILE:LINE, if it was found.
    source: str | None
    percent: float


class Recording(Struct, frozen=True):
    created: float
    command: str
    calls: list[Call]
    shares: list[Share] = []

    @property
    def unjudged_percent(self) -> float | None:
        return round(sum(each.percent for each in self.shares if not each.op), 3) if self.shares else None

    @property
    def files(self) -> dict[str, int]:
        """The size of each stored file."""
        spans = (span for call in self.calls for span in call.spans)
        return {span.file: span.period or span.size for span in spans if span.file}

    @property
    def size(self) -> int:
        return sum(self.files.values())


class Launched(Struct, frozen=True):
    """A kernel of build B that a call launched."""

    name: str
    arch: str
    # Whether A has other code under this name.
    changed: bool
    registers: int | None
    spills: int | None
    scratch: int | None
    lds: int | None
    # Those of its figures that differ from A's, in words.
    moved: str


class Timing(Struct, frozen=True, kw_only=True):
    """How B's time differs from A's. `change` and its `margin` are in percent of A's."""

    change: float | None = None
    margin: float | None = None
    within_noise: bool = True

    @property
    def in_words(self) -> str:
        if self.change is None or self.margin is None:
            return ""
        return f"{self.change:+.1f}% ±{max(self.margin, 0.1):.1f}".replace("-", "−")


class CallResult(Timing, frozen=True, kw_only=True):
    op: str
    arguments: str
    count: int
    result: Result
    detail: str = ""
    # Why it is unproven, if so.
    reason: str = ""
    # The largest error, if it is finite; and the shape of the tensor that `detail` is about.
    error: float | None = None
    shape: list[int] | None = None
    deterministic: bool = True
    a_seconds: float | None = None
    b_seconds: float | None = None
    kernels: list[Launched] = []
    dummies: int = 0


class SkippedCall(Struct, frozen=True):
    op: str
    arguments: str
    count: int
    reason: str


class Replay(Timing, frozen=True, kw_only=True):
    """A replay of a recording. Its timing is that of all calls, weighted by count without the dummies."""

    a: int
    # None for a draft.
    b: int | None
    recording: str
    created: float
    cache: Literal["warm", "cold"]
    processes: int
    result: Result
    calls: list[CallResult]
    skipped: list[SkippedCall]
    warnings: list[str]
    # Why it is unproven, if so.
    reason: str = ""

    @property
    def is_wrong(self) -> bool:
        return not self.is_right and self.result != "unproven"

    @property
    def is_right(self) -> bool:
        return self.result in ("same", "close")

    @property
    def summary(self) -> str:
        """The verdict, as one line of the history."""
        if self.result == "unproven":
            return f"UNPROVEN against {self.a}"
        calls = [call for call in self.calls if self.is_right or call.result == self.result]
        ops = list(dict.fromkeys(call.op.rpartition(":")[2] for call in calls))
        names = ", ".join(ops) if len(ops) <= 2 else f"{len(ops)} ops"
        if not self.is_right:
            shape = f" at {tuple(calls[0].shape)}" if calls[0].shape else ""
            return f"{names}  {self.result.upper()}{shape}"
        noise = ", within the noise" if self.within_noise and self.in_words else ""
        timing = f"{self.in_words} against {self.a}{noise}".strip()
        return "  ".join(filter(None, [names, self.result, timing]))

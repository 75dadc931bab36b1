"""Builds every combination of some values, and ranks them against the unchanged checkout."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from buildkit.base import digests, documents, files, secrets
from buildkit.base.errors import Failure, UsageError, some, suggest
from buildkit.base.events import Events
from buildkit.measure import benchmark, figures
from buildkit.measure.noise import MetricChange
from buildkit.model.record import Record
from buildkit.model.replay import ReplayOptions, Result, Timing
from buildkit.project import config
from buildkit.project.resolve import Request
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.pipeline import rebuild
from buildkit.session import Session
from buildkit.source import constants
from buildkit.store import recordings
from buildkit.tune import calls, replay, subject

_MOST_POINTS = 256
_GOOD = ("same", "close", "ran")
_PROGRESS = "sweep.json"
# A comma inside brackets is part of a value.
_VALUE = re.compile(r"(?:\([^()]*\)|<[^<>]*>|\{[^{}]*\}|[^,])+")
# One value for each flag and name.
_Combination = dict[tuple[str, str], str]


class Point(Timing, frozen=True, kw_only=True):
    values: dict[str, str]
    # None if it was not built.
    build: int | None
    # Under a command with no recording, results are not checked: a point has only "ran".
    result: Result | Literal["ran", "failed", "not built"]
    detail: str = ""

    @property
    def is_good(self) -> bool:
        return self.result in _GOOD and self.change is not None


class SweepReport(msgspec.Struct, frozen=True):
    baseline: int
    # What `change` is of, and which way is better.
    metric: str
    more_is_better: bool
    points: list[Point]
    # What makes the best point permanent: each a place, and what it should read. Empty if none beats the baseline.
    edits: list[tuple[str, str]]
    # Whether the points' results were held against a recording.
    checked: bool


class _Progress(msgspec.Struct, frozen=True):
    """The points of a sweep that has not ended, in the order of the combinations."""

    sweep: str
    metric: str
    points: list[Point]


class SweepOptions(NamedTuple):
    targets: Sequence[str]
    replaying: ReplayOptions
    command: Sequence[str]
    metric: str | None
    # Whether the command needs the service; and what runs it on two builds, and gives each figure's change.
    has_service: bool
    compare: Callable[[int, int], Mapping[str, MetricChange]]
    runs: int | None


def sweep(request: Request, events: Events, options: SweepOptions) -> SweepReport:
    """Builds and measures each combination of the values in `request`. Nothing stays installed."""
    axes = {flag: config.assignments(flag, request.flags) for flag in config.ASSIGNING}
    plain, combinations = with_values(request, {}), _combinations(axes)
    if options.metric and figures.Metric.parse(options.metric).is_more_better is None:
        hint = f"Write --metric {options.metric}:min or --metric {options.metric}:max."
        raise UsageError("usage", f"the name {options.metric} does not say which way is better", hint)
    session = Session.open(plain, events)
    snapshot = session.scan().snapshot
    constants.edits(session.project, snapshot, axes["set"])  # A wrong name is refused before any compile.

    def build(values: _Combination, events: Events) -> int:
        steps = RebuildOptions(options.targets, install=False)
        return rebuild(with_values(request, values), steps, events).build

    first = build({}, events.fresh())
    session = Session.open(plain, events)
    baseline = session.store.find(str(first))
    progress = _progress(session, baseline, axes, options)
    metric = figures.Metric.parse(progress.metric)
    is_checked = not options.command or bool(options.replaying.calls or recordings.latest(session.store))
    if is_checked:
        calls.require(session, baseline, options.replaying.calls)
    workers = replay.replayer(session.project, options.replaying) if is_checked else contextlib.nullcontext()
    with workers as replayer:
        for values in combinations[len(progress.points) :]:
            shown = {name: secrets.shown(name, text) for (_, name), text in values.items()}
            title = " ".join(f"{name}={text}" for name, text in shown.items())
            events.say("sweep", f"{len(progress.points) + 1} of {len(combinations)}: {title}")
            try:
                point = Point(values=shown, build=build(values, events.fresh()), result="ran")
            except Failure as error:
                detail = secrets.redact(error.message)
                point = Point(values=shown, build=None, result="not built", detail=detail)
            if build({}, Events()) != baseline.id:
                hint = "Undo that to resume, or sweep anew."
                raise Failure("edited", "the checkout changed during the sweep", hint)
            if point.build and replayer:
                point = _replayed(point, Session.open(plain, events), baseline, replayer)
            if options.command and point.result in _GOOD:
                point = _benchmarked(point, baseline, metric.name, options)
            progress.points.append(point)
            documents.save(session.store.folder / _PROGRESS, progress)
    files.remove(session.store.folder / _PROGRESS)

    def loss(point: Point) -> float:
        return (point.change or 0) * (-1 if metric.is_more_better else 1) if point.is_good else math.inf

    ranked, edits = sorted(progress.points, key=loss), []
    best = ranked[0]
    if loss(best) < 0 and not best.within_noise:
        edits = constants.edits(session.project, snapshot, {name: best.values[name] for name in axes["set"]})
        for name in axes["define"]:
            text = msgspec.json.encode(best.values[name]).decode()
            edits.append((f"{config.FILE_NAME}, under [cmake]", f"{name} = {text}"))
    return SweepReport(baseline.id, metric.name, bool(metric.is_more_better), ranked, edits, is_checked)


def with_values(request: Request, values: _Combination) -> Request:
    """The request with just these values for `--set` and `-D`."""
    flags = dict(request.flags)
    for flag in config.ASSIGNING:
        flags[flag] = tuple(f"{name}={text}" for (own, name), text in values.items() if own == flag)
    return request._replace(flags=flags)


def _combinations(axes: dict[str, dict[str, str]]) -> list[_Combination]:
    lists = {
        (flag, name): list(dict.fromkeys(filter(None, map(str.strip, _VALUE.findall(text)))))
        for flag, given in axes.items()
        for name, text in given.items()
    }
    count = math.prod(map(len, lists.values()))
    if not (lists and count):
        raise UsageError("usage", "there is nothing to sweep", "Give --set NAME=A,B or -D VAR=X,Y.")
    if count > _MOST_POINTS:
        message = f"that is {count:,} builds, and the limit is {_MOST_POINTS}"
        raise UsageError("limit", message, "Sweep fewer values.")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _progress(session: Session, baseline: Record, axes: object, options: SweepOptions) -> _Progress:
    """What an interrupted sweep has left, if it asked the same of the same recording; or else a new start."""
    store = session.store
    name = options.replaying.calls or recordings.latest(store)
    recorded = recordings.load(store, name).created if name and name in recordings.names(store) else None
    asked = options.targets, options.replaying, options.command, options.metric, options.runs
    identity = digests.of_values(baseline.id, baseline.digest, axes, asked, recorded)
    with contextlib.suppress(documents.Damaged):
        found = documents.load(store.folder / _PROGRESS, _Progress)
        if found and found.sweep == identity:
            session.events.say("sweep", f"resuming after {len(found.points)} of its points")
            return found
    return _Progress(identity, _metric(session, baseline, options), [])


def _metric(session: Session, baseline: Record, options: SweepOptions) -> str:
    """What to rank by. The command runs once to tell, so that a doubt comes up before any point is built."""
    if not options.command:
        return "time"
    if options.has_service:
        is_vllm = {"bench", "serve"} <= set(options.command)
        return options.metric or ("output_throughput" if is_vllm else benchmark.DURATION)
    with benchmark.on(session, baseline, options.command) as command:
        numbers, unread = command.warm_up()
    if options.metric:
        _require_among(figures.Metric.parse(options.metric).name, numbers)
        return options.metric
    own = [name for name in numbers if name != benchmark.DURATION]
    if not (own or unread):
        note = "the command gives no figure as JSON, so its whole duration ranks the points"
        session.events.say("note", note)
        return benchmark.DURATION
    first = next((name for name in own if figures.is_more_better(name) is not None), "")
    alike = [name for name in own if name.rpartition(".")[2] == first.rpartition(".")[2]]
    if len(alike) == 1 and not unread:
        return first
    doubt = unread[0] if unread else f"it gives {some(alike or own, 8)}"
    hint = f"Choose one, and which way is better: --metric {(alike or own or [benchmark.DURATION])[0]}:min, or :max."
    raise UsageError("usage", f"it is not clear which number of the command ranks the points: {doubt}", hint)


def _require_among(name: str, numbers: Collection[str]) -> None:
    if name not in numbers:
        raise UsageError("usage", f"the benchmark gives no number named {name}", suggest(name, numbers))


def _replayed(point: Point, session: Session, baseline: Record, replayer: replay.Replayer) -> Point:
    build = subject.of_build(session, session.store.find(str(point.build)))
    found = replayer.replay(session, baseline, build)
    session.events.say("verdict", f"build {point.build}  {found.summary}")
    detail = found.reason or next(call.detail for call in found.calls if call.result == found.result)
    return _timed(replace(point, result=found.result, detail=detail), found if found.is_right else Timing())


def _benchmarked(point: Point, baseline: Record, metric: str, options: SweepOptions) -> Point:
    assert point.build
    try:
        changes = options.compare(baseline.id, point.build)
    except Failure as error:
        return _timed(replace(point, result="failed", detail=secrets.redact(error.message)), Timing())
    _require_among(metric, changes)
    return _timed(point, changes[metric])


def _timed(point: Point, timing: Timing | MetricChange) -> Point:
    return replace(point, change=timing.change, margin=timing.margin, within_noise=timing.within_noise)

"""Tries every combination of some values, and ranks them against the unchanged checkout."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from buildkit.base import digests, documents, files, secrets
from buildkit.base.errors import Failure, UsageError, some, suggest
from buildkit.base.events import Events
from buildkit.install import view
from buildkit.measure import benchmark, figures
from buildkit.measure.noise import MetricChange
from buildkit.model.record import Record
from buildkit.model.replay import ReplayOptions, Timing
from buildkit.project import config
from buildkit.project.resolve import Request
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.pipeline import rebuild
from buildkit.session import Session
from buildkit.source import constants
from buildkit.store import recordings
from buildkit.tune import calls
from buildkit.tune.points import Combination, Measurer, Point, Shape, with_values
from buildkit.tune.schedule import Schedule
from buildkit.tune.subject import Subject

_MOST_POINTS = 256
_PROGRESS = "sweep.json"
# A comma inside brackets is part of a value.
_VALUE = re.compile(r"(?:\([^()]*\)|<[^<>]*>|\{[^{}]*\}|[^,])+")


class BestShape(Shape, frozen=True, kw_only=True):
    values: dict[str, str]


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
    # For each replayed call, the point that is best for it alone.
    shapes: list[BestShape] = []


class _Progress(msgspec.Struct, frozen=True):
    """The points of a sweep that has not ended, by the numbers of their combinations."""

    sweep: str
    metric: str
    points: list[tuple[int, Point]]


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
    """Measures each combination of the values in `request`. Nothing stays installed."""
    axes = {flag: config.assignments(flag, request.flags) for flag in config.ASSIGNING}
    plain, combinations = with_values(request, {}), _combinations(axes)
    if options.metric and figures.Metric.parse(options.metric).is_more_better is None:
        hint = f"Write --metric {options.metric}:min or --metric {options.metric}:max."
        raise UsageError("usage", f"the name {options.metric} does not say which way is better", hint)
    session = Session.open(plain, events)
    snapshot = session.scan().snapshot
    # A wrong name is refused before any compile.
    places = [place for place, _ in constants.edits(session.project, snapshot, axes["set"])]
    compiles = bool(axes["define"]) or not all(".py:" in place for place in places)

    first = rebuild(plain, RebuildOptions(options.targets, install=False), events.fresh()).build
    session = Session.open(plain, events)
    baseline = session.store.find(str(first))
    is_checked = not options.command or bool(options.replaying.calls or recordings.latest(session.store))
    recording = calls.require(session, baseline, options.replaying.calls).recording if is_checked else None
    progress = _progress(session, baseline, axes, options, recording.created if recording else None)
    metric, done = figures.Metric.parse(progress.metric), dict(progress.points)

    def loss(number: int) -> float:
        point = done[number]
        return (point.change or 0) * (-1 if metric.is_more_better else 1) if point.is_good else math.inf

    def is_a_gain(number: int) -> bool:
        return loss(number) < 0 and not done[number].within_noise

    def note(number: int, point: Point) -> None:
        done[number] = point
        documents.save(session.store.folder / _PROGRESS, replace(progress, points=list(done.items())))

    with contextlib.ExitStack() as stack:
        replaying = options.replaying if is_checked else None
        under_command = functools.partial(_benchmarked, session, baseline, metric.name, options)
        measurer = Measurer(
            stack, session, baseline, options.targets, replaying, under_command if options.command else None
        )
        if options.command and options.has_service:  # Only a build may be installed.
            for number, values in enumerate(combinations):
                if number not in done:
                    note(number, measurer.of_build(values, f"{number + 1} of {len(combinations)}"))
        else:
            Schedule(measurer, combinations, done, note).run(compiles=compiles)
        ranked = sorted(sorted(done), key=loss)
        # A draft only advises. The first whose build bears it out is the winner.
        while is_a_gain(ranked[0]) and done[ranked[0]].build is None:
            note(ranked[0], measurer.of_build(combinations[ranked[0]], "building the best"))
            if not is_a_gain(ranked[0]):
                ranked.sort(key=loss)
    files.remove(session.store.folder / _PROGRESS)

    points, edits = [done[number] for number in ranked], []
    if is_a_gain(ranked[0]):
        best = points[0]
        edits = constants.edits(session.project, snapshot, {name: best.values[name] for name in axes["set"]})
        for name in axes["define"]:
            text = msgspec.json.encode(best.values[name]).decode()
            edits.append((f"{config.FILE_NAME}, under [cmake]", f"{name} = {text}"))
    more = bool(metric.is_more_better)
    return SweepReport(baseline.id, metric.name, more, points, edits, is_checked, _best_shapes(points))


def _best_shapes(points: list[Point]) -> list[BestShape]:
    """For each call, the best of the right points. Within the margins, that is the one that ranks higher."""
    best: dict[tuple[str, str], BestShape] = {}
    for point in (each for each in points if each.is_good):
        for shape in point.shapes:
            key = shape.op, shape.arguments
            if key not in best or _is_clearly_faster(shape, best[key]):
                best[key] = BestShape(**msgspec.structs.asdict(shape), values=point.values)
    return list(best.values())


def _is_clearly_faster(one: Timing, other: Timing) -> bool:
    return (one.change or 0) + (one.margin or 0) < (other.change or 0) - (other.margin or 0)


def _combinations(axes: dict[str, dict[str, str]]) -> list[Combination]:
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


def _progress(
    session: Session, baseline: Record, axes: object, options: SweepOptions, recorded: float | None
) -> _Progress:
    """What an interrupted sweep has left, if it asked the same of the same recording; or else a new start."""
    asked = options.targets, options.replaying, options.command, options.metric, options.runs
    checks = msgspec.to_builtins(session.project.config.check)
    identity = digests.of_values(baseline.id, baseline.digest, axes, asked, recorded, checks)
    with contextlib.suppress(documents.Damaged):
        found = documents.load(session.store.folder / _PROGRESS, _Progress)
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
    with benchmark.on(session, benchmark.Version.of_build(session, baseline), options.command) as command:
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


def _benchmarked(
    session: Session, baseline: Record, metric: str, options: SweepOptions, point: Point, b: Subject
) -> Point:
    try:
        if b.build:
            changes = options.compare(baseline.id, b.build)
        else:
            make_view = functools.partial(view.make, session.site, b.installs, b.libraries)
            draft = benchmark.Version(None, {path: b.digests[path] for path in b.libraries}, make_view)
            a = benchmark.Version.of_build(session, baseline)
            changes = benchmark.alternate(session, a, draft, options.command, (), options.runs)[1]
    except Failure as error:
        return Point(
            values=point.values, build=point.build, result="failed", detail=secrets.redact(error.message)
        )
    _require_among(metric, changes)
    return replace(point, shapes=[]).timed(changes[metric])

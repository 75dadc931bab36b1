"""Builds every combination of some values, and ranks them against the unchanged checkout."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from buildkit.base import digests, documents, files, secrets
from buildkit.base.errors import Failure, UsageError, some, suggest
from buildkit.base.events import Events
from buildkit.measure import benchmark, figures
from buildkit.measure.noise import MetricChange
from buildkit.model.replay import ReplayOptions, Result, Timing
from buildkit.project import config
from buildkit.project.resolve import Request
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.pipeline import rebuild
from buildkit.session import Session
from buildkit.source import constants
from buildkit.store import recordings
from buildkit.tune import calls, replay, subject

MOST_POINTS = 256
_GOOD = ("same", "close", "ran")
_PROGRESS = "sweep.json"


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
    """Of a sweep that has not ended. `points` are in the order of the combinations."""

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


# Given a build and the metric, it returns the fields of its point.
Measure = Callable[[Session, int, str], dict[str, object]]


def sweep(request: Request, events: Events, options: SweepOptions) -> SweepReport:
    """`request` has the lists of values. Nothing stays installed."""
    axes = {flag: config.assignments(flag, request.flags) for flag in config.ASSIGNING}
    plain = without_values(request)
    combinations = _combinations(axes)
    if options.metric and figures.Metric.parse(options.metric).is_more_better is None:
        hint = f"Write --metric {options.metric}:min or --metric {options.metric}:max."
        raise UsageError("usage", f"the name {options.metric} does not say which way is better", hint)
    session = Session.open(plain, events)
    snapshot = session.scan().snapshot
    constants.edits(session.project, snapshot, axes["set"])  # A wrong name is refused before any compile.

    def build(values: dict[tuple[str, str], str]) -> int:
        given = {
            flag: tuple(f"{name}={text}" for (own, name), text in values.items() if own == flag)
            for flag in axes
        }
        unchanged = RebuildOptions(options.targets, install=False)
        return rebuild(plain._replace(flags={**plain.flags, **given}), unchanged, events.fresh()).build

    baseline = build({})
    session = Session.open(plain, events)
    identity = digests.of_values(
        baseline, session.store.find(str(baseline)).digest, axes, _asked(options), _recorded(session, options)
    )
    path = session.store.folder / _PROGRESS
    progress = _resumed(path, identity, events) or _Progress(
        identity, _metric(session, baseline, options), []
    )
    metric = figures.Metric.parse(progress.metric)
    is_checked = not options.command or bool(options.replaying.calls or recordings.latest(session.store))
    with _measuring(session, baseline, options, is_checked=is_checked) as measure:
        for values in combinations[len(progress.points) :]:
            shown = {name: secrets.shown(name, text) for (_, name), text in values.items()}
            title = " ".join(f"{name}={text}" for name, text in shown.items())
            events.say("sweep", f"{len(progress.points) + 1} of {len(combinations)}: {title}")
            try:
                number, fields = build(values), dict[str, object]()
            except Failure as error:
                number, fields = None, {"result": "not built", "detail": secrets.redact(error.message)}
            if rebuild(plain, RebuildOptions(options.targets, install=False), Events()).build != baseline:
                raise Failure(
                    "edited", "the checkout changed during the sweep", "Undo that to resume, or sweep anew."
                )
            if number:
                fields = measure(Session.open(plain, events), number, metric.name)
            progress.points.append(msgspec.convert({"values": shown, "build": number, **fields}, Point))
            documents.save(path, progress)
    files.remove(path)

    sign = -1 if metric.is_more_better else 1
    ranked = sorted(
        zip(progress.points, combinations, strict=True),
        key=lambda pair: sign * (pair[0].change or 0) if pair[0].is_good else math.inf,
    )
    best, values = ranked[0]
    edits = []
    if best.is_good and not best.within_noise and sign * (best.change or 0) < 0:
        chosen = {name: best.values[name] for flag, name in values if flag == "set"}
        edits = constants.edits(session.project, snapshot, chosen)
        quoted = (
            (name, msgspec.json.encode(best.values[name]).decode())
            for flag, name in values
            if flag == "define"
        )
        edits += [(f"{config.FILE_NAME}, under [cmake]", f"{name} = {text}") for name, text in quoted]
    return SweepReport(baseline, metric.name, sign < 0, [point for point, _ in ranked], edits, is_checked)


def without_values(request: Request) -> Request:
    return request._replace(flags={**request.flags, **dict.fromkeys(config.ASSIGNING, ())})


def _combinations(axes: dict[str, dict[str, str]]) -> list[dict[tuple[str, str], str]]:
    # A comma inside brackets is part of a value.
    one = re.compile(r"(?:\([^()]*\)|<[^<>]*>|\{[^{}]*\}|[^,])+")
    lists = {
        (flag, name): list(dict.fromkeys(filter(None, map(str.strip, one.findall(text)))))
        for flag, given in axes.items()
        for name, text in given.items()
    }
    count = math.prod(map(len, lists.values()))
    if not (lists and count):
        raise UsageError("usage", "there is nothing to sweep", "Give --set NAME=A,B or -D VAR=X,Y.")
    if count > MOST_POINTS:
        raise UsageError(
            "limit", f"that is {count:,} builds, and the limit is {MOST_POINTS}", "Sweep fewer values."
        )
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _asked(options: SweepOptions) -> object:
    return options.targets, options.replaying, options.command, options.metric, options.runs


def _recorded(session: Session, options: SweepOptions) -> float | None:
    """When the recording was made, if there is one."""
    name = options.replaying.calls or recordings.latest(session.store)
    return (
        recordings.load(session.store, name).created
        if name and name in recordings.names(session.store)
        else None
    )


def _resumed(path: Path, identity: str, events: Events) -> _Progress | None:
    with contextlib.suppress(documents.Damaged):
        if (found := documents.load(path, _Progress)) and found.sweep == identity:
            events.say("sweep", f"resuming after {len(found.points)} of its points")
            return found
    return None


def _metric(session: Session, baseline: int, options: SweepOptions) -> str:
    """What to rank by. The command runs once to tell, so that a doubt comes up before any point is built."""
    if not options.command:
        return "time"
    if options.has_service:
        return options.metric or (
            "output_throughput" if {"bench", "serve"} <= set(options.command) else benchmark.DURATION
        )
    with benchmark.on(session, session.store.find(str(baseline)), options.command) as command:
        numbers, unread = command.warm_up()
    if options.metric:
        _require_among(figures.Metric.parse(options.metric).name, numbers)
        return options.metric
    own = [name for name in numbers if name != benchmark.DURATION]
    if not (own or unread):
        session.events.say(
            "note", "the command gives no figure as JSON, so its whole duration ranks the points"
        )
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


@contextlib.contextmanager
def _measuring(
    session: Session, baseline: int, options: SweepOptions, *, is_checked: bool
) -> Iterator[Measure]:
    record = session.store.find(str(baseline))

    def by_replay(session: Session, build: int, replayer: replay.Replayer) -> dict[str, object]:
        found = replayer.replay(session, record, subject.of_build(session, session.store.find(str(build))))
        session.events.say("verdict", f"build {build}  {found.summary}")
        detail = found.reason or next(call.detail for call in found.calls if call.result == found.result)
        return {"result": found.result, "detail": detail, **(_timing(found) if found.is_right else {})}

    def measure(session: Session, build: int, metric: str) -> dict[str, object]:
        fields: dict[str, object] = by_replay(session, build, replayer) if replayer else {"result": "ran"}
        if not options.command or fields["result"] not in _GOOD:
            return fields
        try:
            found = options.compare(baseline, build)
        except Failure as error:
            return {"result": "failed", "detail": secrets.redact(error.message)}
        _require_among(metric, found)
        return fields | _timing(found[metric])

    if is_checked:
        calls.require(session, record, options.replaying.calls)
    with (
        replay.replayer(session.project, options.replaying)
        if is_checked
        else contextlib.nullcontext() as replayer
    ):
        yield measure


def _timing(found: object) -> dict[str, object]:
    return {name: getattr(found, name) for name in Timing.__struct_fields__}

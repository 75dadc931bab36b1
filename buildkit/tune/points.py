"""The points of a sweep, and how one is measured: as a draft, or as a build."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from buildkit.base import process, secrets
from buildkit.base.errors import BuildkitError, Failure
from buildkit.base.events import Activity, Events
from buildkit.measure.noise import MetricChange
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions, Result, Timing
from buildkit.project import config
from buildkit.project.resolve import Request
from buildkit.rebuild import pipeline
from buildkit.rebuild.options import RebuildOptions
from buildkit.session import Session
from buildkit.tune import calls, lanes, other_nodes, replay, subject
from buildkit.tune.drafts import Drafter
from buildkit.tune.lanes import Order, Outcome
from buildkit.tune.other_nodes import RemoteCard
from buildkit.tune.pair import Incomplete
from buildkit.tune.replay import Replayer
from buildkit.tune.schedule import Again, Schedule
from buildkit.tune.subject import Subject

# What replays a point. With no recording, nothing does.
Card = Replayer | RemoteCard | None
# One value for each flag and name.
Combination = dict[tuple[str, str], str]


class Shape(Timing, frozen=True, kw_only=True):
    """A point's change in one replayed call."""

    op: str
    arguments: str
    count: int


class Point(Timing, frozen=True, kw_only=True):
    values: dict[str, str]
    # None for a draft, and if it did not compile.
    build: int | None = None
    # Under a command with no recording, results are not checked: a point has only "ran".
    result: Result | Literal["ran", "failed", "not built"] = "ran"
    detail: str = ""
    shapes: list[Shape] = field(default_factory=list)

    @property
    def is_right(self) -> bool:
        return self.result in ("same", "close", "ran")

    @property
    def is_good(self) -> bool:
        return self.is_right and self.change is not None

    @property
    def made(self) -> str:
        return str(self.build or ("" if self.result == "not built" else "draft"))

    def timed(self, timing: Timing | MetricChange) -> "Point":
        return replace(self, change=timing.change, margin=timing.margin, within_noise=timing.within_noise)


def with_values(request: Request, values: Combination) -> Request:
    """The request with just these values for `--set` and `-D`."""
    flags = dict(request.flags)
    for flag in config.ASSIGNING:
        flags[flag] = tuple(f"{name}={text}" for (own, name), text in values.items() if own == flag)
    return request._replace(flags=flags)


class Measurer:
    """Measures combinations against the unchanged checkout. Its workers end with the `stack`."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        session: Session,
        baseline: Record,
        targets: Sequence[str],
        replaying: ReplayOptions | None,
        under_command: Callable[[Point, Subject], Point] | None,
    ) -> None:
        """`under_command` times a point that is right, in place of the replay."""
        self._stack, self._session, self._baseline = stack, session, baseline
        self._steps = RebuildOptions(targets, install=False, is_for_a_command=bool(under_command))
        self._replayer = self._start(replaying) if replaying else None
        self._under_command = under_command
        self._drafter: Drafter | None = None
        # The points that need a whole draft.
        self._whole: set[int] = set()

    def of_build(self, values: Combination, title: str) -> Point:
        point, session = self._announced(values, title), self._session
        try:
            built = pipeline.rebuild(
                with_values(session.request, values), self._steps, session.events.fresh()
            )
            point = replace(point, build=built.build)
        except Failure as error:
            point = _not_built(point, error)
        lanes.require_unchanged(session.request, self._steps, self._baseline)
        if not point.build:
            return point
        session = Session.open(session.request, session.events)
        b = subject.of_build(session, session.store.find(str(point.build)))
        found = self._replayer.replay(session, self._baseline, b) if self._replayer else None
        return self._finished(point, b, found)

    def of_drafts(
        self,
        combinations: dict[int, Combination],
        total: int,
        done: Iterable[Point],
        note: Callable[[int, Point], None],
        *,
        compiles: bool,
    ) -> None:
        """Gives `note` each point with its number. `done` is a live view of those that it was given."""
        self._combinations, self._total, self._done, self._note = combinations, total, done, note
        session, first, count = self._session, self._replayer, len(combinations)
        cards: list[Card] = [first]
        if first and not self._under_command:
            remote = other_nodes.free_cards(self._stack, session, self._baseline, first, count - 1)
            self._drafter = Drafter(session, self._baseline, first)
            local = self._on_other_cards(first, count - 1) if self._drafter.launches_kernels else []
            if others := [*(each.options.device for each in local), *(each.name for each in remote)]:
                session.events.say("sweep", f"also timing on {', '.join(others)}")
            cards = [*remote, first, *local]
        opened = lanes.open_lanes(session, self._baseline, count if compiles else 1)
        with process.supervised():
            Schedule(self, list(combinations), opened, cards).run()

    def needs_quiet(self, card: Card) -> bool:
        is_on_a_card = self._drafter and self._drafter.launches_kernels
        return not (is_on_a_card or isinstance(card, RemoteCard))

    def order(self, number: int) -> Order:
        request, values = self._session.request, _named(self._combinations[number]).values
        self._session.events.progress([Activity(f"the draft of {_in_words(values)}", time.time())])
        drafter = None if number in self._whole else self._drafter
        return Order(
            with_values(request, self._combinations[number]), request, self._steps, self._baseline, drafter
        )

    def drafted(self, number: int, outcome: Outcome) -> None:
        self._session.events.progress([])
        point = self._announced(self._combinations[number], f"{number + 1} of {self._total}")
        for event in outcome.said:
            self._session.events.pass_on(event)
        if self._drafter and outcome.drafter:
            self._drafter.learn_from(outcome.drafter)
        if isinstance(error := outcome.draft, BuildkitError):
            if not isinstance(error, Failure) or error.kind == "edited":
                raise error
            self._note(number, _not_built(point, error))

    def timing(self, card: Card, b: Subject, give_up: Callable[[], None]) -> Callable[[], Replay | None]:
        if not card:
            return lambda: None
        # Another thread must share neither this one's caches nor its screen.
        session, best = Session.open(self._session.request, Events()), _best_of(self._done)
        return functools.partial(card.replay, session, self._baseline, b, give_up, best)

    def timed(self, number: int, card: Card, b: Subject, result: "Future[Replay | None]") -> None:
        point = _named(self._combinations[number])
        try:
            found = result.result()
        except Incomplete as lack:
            assert self._drafter
            if self._drafter.learn(self._session, lack):
                self._whole.add(number)
            raise Again from None
        except other_nodes.Unfit as reason:
            self._session.events.say("note", str(reason))
            raise Again(loses_card=True) from None
        except Failure as error:
            if error.kind != "import":
                raise
            self._note(number, _not_built(point, error))
        else:
            self._note(number, self._finished(point, b, found, card))

    def _finished(self, point: Point, b: Subject, found: Replay | None, card: Card = None) -> Point:
        if found:
            point = self._judged(point, found, f"  (on {card.name})" if isinstance(card, RemoteCard) else "")
        return self._under_command(point, b) if self._under_command and point.is_right else point

    def _start(self, options: ReplayOptions) -> Replayer:
        session = self._session
        started = self._stack.enter_context(replay.replayer(session.project, options, keeps_calls=True))
        started.warm_up(session, calls.require(session, self._baseline, options.calls))
        return started

    def _on_other_cards(self, first: Replayer, most: int) -> list[Replayer]:
        """A replayer for each idle card. A has a copy on each, so a point meets it on its own card."""
        others = [] if first.options.device else first.free_cards().others[: max(most, 0)]
        return [self._start(first.options._replace(device=card)) for card in others]

    def _announced(self, values: Combination, title: str) -> Point:
        point = _named(values)
        self._session.events.say("sweep", f"{title}: {_in_words(point.values)}")
        return point

    def _judged(self, point: Point, found: Replay, where: str) -> Point:
        for warning in found.warnings:
            self._session.events.warn(warning)
        self._session.events.say("verdict", f"{_in_words(point.values)}  {found.summary}{where}")
        detail = found.reason or next(call.detail for call in found.calls if call.result == found.result)
        shapes = [
            Shape(
                op=each.op,
                arguments=each.arguments,
                count=each.count,
                change=each.change,
                margin=each.margin,
                within_noise=each.within_noise,
            )
            for each in found.calls
            if found.is_right and each.change is not None
        ]
        return replace(point, result=found.result, detail=detail, shapes=shapes).timed(
            found if found.is_right else Timing()
        )


def _named(values: Combination) -> Point:
    return Point(values={name: secrets.shown(name, text) for (_, name), text in values.items()})


def _best_of(points: Iterable[Point]) -> replay.Best:
    best: dict[tuple[str, str], float] = {}
    for shape in (shape for point in points for shape in point.shapes):
        best[shape.op, shape.arguments] = min(best.get((shape.op, shape.arguments), 0), shape.change or 0)
    return best


def _not_built(point: Point, error: Failure) -> Point:
    return replace(point, result="not built", detail=secrets.redact(error.message))


def _in_words(values: dict[str, str]) -> str:
    return " ".join(f"{name}={text}" for name, text in values.items())

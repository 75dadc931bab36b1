"""The points of a sweep, and how one is measured against the unchanged checkout."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from buildkit.base import secrets
from buildkit.base.errors import BuildkitError, Failure
from buildkit.measure.noise import MetricChange
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions, Result, Timing
from buildkit.project import config
from buildkit.project.resolve import Request
from buildkit.rebuild import pipeline
from buildkit.rebuild.options import RebuildOptions
from buildkit.session import Session
from buildkit.tune import lanes, other_nodes, replay, subject
from buildkit.tune.drafts import Drafter
from buildkit.tune.other_nodes import RemoteCard
from buildkit.tune.replay import Replayer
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
    shapes: list[Shape] = msgspec.field(default_factory=list)

    @classmethod
    def of(cls, values: Combination) -> "Point":
        return cls(values={name: secrets.shown(name, text) for (_, name), text in values.items()})

    @property
    def label(self) -> str:
        return " ".join(f"{name}={text}" for name, text in self.values.items())

    @property
    def is_right(self) -> bool:
        return self.result in ("same", "close", "ran")

    @property
    def is_good(self) -> bool:
        return self.is_right and self.change is not None

    @property
    def made(self) -> str:
        return str(self.build or ("" if self.result == "not built" else "draft"))

    def not_built(self, error: BuildkitError) -> "Point":
        return replace(self, result="not built", detail=secrets.redact(error.message))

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
        self._stack, self.session, self.baseline = stack, session, baseline
        self.steps = RebuildOptions(targets, install=False, is_for_a_command=bool(under_command))
        self._replayer = self._start(replaying) if replaying else None
        self._under_command = under_command
        # Once cards are open for replays, it chooses the instances that a draft holds.
        self.drafter: Drafter | None = None

    def of_build(self, values: Combination, title: str) -> Point:
        point, session = Point.of(values), self.session
        session.events.say("sweep", f"{title}: {point.label}")
        try:
            built = pipeline.rebuild(with_values(session.request, values), self.steps, session.events.fresh())
            point = replace(point, build=built.build)
        except Failure as error:
            point = point.not_built(error)
        lanes.require_unchanged(session.request, self.steps, self.baseline)
        if not point.build:
            return point
        session = Session.open(session.request, session.events)
        b = subject.of_build(session, session.store.find(str(point.build)))
        found = self._replayer.replay(session, self.baseline, b) if self._replayer else None
        return self.finished(point, b, found)

    def open_cards(self, most: int) -> list[Card]:
        """The cards that are free to time drafts: this one, and `most` others each here and on other nodes."""
        session, first = self.session, self._replayer
        if not first or self._under_command:
            return [first]
        remote = other_nodes.free_cards(self._stack, session, self.baseline, first, most)
        self.drafter = Drafter(session, self.baseline, first)
        may_use_more = self.drafter.launches_kernels and not first.options.device
        devices = first.free_cards().others[: max(most, 0)] if may_use_more else []
        # A has a copy on each, so a point meets it on its own card.
        local = [self._start(first.options._replace(device=device)) for device in devices]
        if others := [*devices, *(each.name for each in remote)]:
            session.events.say("sweep", f"also timing on {', '.join(others)}")
        return [*remote, first, *local]

    def finished(self, point: Point, b: Subject, found: Replay | None, card: Card = None) -> Point:
        """The point with its replay's verdict, if it had one, and with its time under the command."""
        if found:
            point = self._judged(point, found, f"  (on {card.name})" if isinstance(card, RemoteCard) else "")
        return self._under_command(point, b) if self._under_command and point.is_right else point

    def _start(self, options: ReplayOptions) -> Replayer:
        started = self._stack.enter_context(replay.replayer(self.session.project, options, keeps_calls=True))
        started.warm_up(self.session, self.baseline)
        return started

    def _judged(self, point: Point, found: Replay, where: str) -> Point:
        for warning in found.warnings:
            self.session.events.warn(warning)
        self.session.events.say("verdict", f"{point.label}  {found.summary}{where}")
        detail = found.reason or next(call.detail for call in found.calls if call.result == found.result)
        point = replace(point, result=found.result, detail=detail)
        if not found.is_right:
            return point
        timed = (call for call in found.calls if call.change is not None)
        shapes = [msgspec.convert(call, Shape, from_attributes=True) for call in timed]
        return replace(point, shapes=shapes).timed(found)

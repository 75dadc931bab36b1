"""The points of a sweep, and how one is measured: as a draft while the next compiles, or as a build."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import field
from msgspec.structs import replace

from buildkit.backends.api import Timeline
from buildkit.base import files, secrets
from buildkit.base.errors import Failure
from buildkit.base.events import Events
from buildkit.measure.noise import MetricChange
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions, Result, Timing
from buildkit.project import config
from buildkit.project.resolve import Request
from buildkit.rebuild import pipeline, storage
from buildkit.rebuild.options import Hooks, Rebuilding, RebuildOptions
from buildkit.session import Session, exclusive
from buildkit.tune import calls, replay, subject
from buildkit.tune.drafts import Drafter
from buildkit.tune.pair import BUSY_PERCENT, Incomplete
from buildkit.tune.replay import Replayer
from buildkit.tune.subject import Subject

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


class _Job(NamedTuple):
    """A combination that is to be drafted."""

    number: int
    values: Combination
    is_whole: bool = False


class Measurer:
    """Measures combinations against the unchanged checkout. Its workers end with the `stack`."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        session: Session,
        baseline: Record,
        targets: Sequence[str],
        replaying: ReplayOptions | None,
    ) -> None:
        self._stack, self._session, self._baseline = stack, session, baseline
        self._steps = RebuildOptions(targets, install=False)
        self._replayer = self._start(replaying) if replaying else None

    def of_build(self, values: Combination, title: str, *, is_for_a_command: bool = False) -> Point:
        point, session = self._announced(values, title), self._session
        steps = self._steps._replace(is_for_a_command=is_for_a_command)
        try:
            built = pipeline.rebuild(with_values(session.request, values), steps, session.events.fresh())
            point = replace(point, build=built.build)
        except Failure as error:
            point = _not_built(point, error)
        self._require_unchanged()
        if not (point.build and self._replayer):
            return point
        session = Session.open(session.request, session.events)
        b = subject.of_build(session, session.store.find(str(point.build)))
        return self._judged(point, self._replayer.replay(session, self._baseline, b))

    def of_drafts(
        self,
        combinations: dict[int, Combination],
        total: int,
        done: Iterable[Point],
        note: Callable[[int, Point], None],
    ) -> None:
        """Gives `note` each point with its number. `done` is a live view of those that it was given."""
        assert self._replayer
        drafter = Drafter(self._session, self._baseline, self._replayer)
        # A compile would disturb the timing of calls that run on the host.
        overlaps = drafter.launches_kernels
        free = self._on_free_cards(self._replayer, len(combinations)) if overlaps else [self._replayer]
        waiting = [_Job(*each) for each in combinations.items()]
        running: dict[futures.Future[Replay], tuple[_Job, Point, Replayer, Path]] = {}

        def finish_one() -> None:
            future = next(futures.as_completed(running))
            job, point, replayer, folder = running.pop(future)
            free.append(replayer)
            files.remove_tree(folder)
            try:
                note(job.number, self._judged(point, future.result()))
            except Incomplete as lack:
                waiting.insert(0, job._replace(is_whole=drafter.learn(self._session, lack)))
            except Failure as error:
                if error.kind != "import":
                    raise
                note(job.number, _not_built(point, error))

        with tempfile.TemporaryDirectory() as scratch, _Timers(len(free)) as timers:
            while waiting or running:
                if running and (not (waiting and overlaps) or any(each.done() for each in running)):
                    finish_one()
                    continue
                job, folder = waiting.pop(0), Path(tempfile.mkdtemp(dir=scratch))
                point = self._announced(job.values, f"{job.number + 1} of {total}")
                try:
                    b = self._draft(drafter, job, folder)
                except Failure as error:
                    self._require_unchanged()
                    note(job.number, _not_built(point, error))
                    continue
                self._require_unchanged()
                if not free:
                    finish_one()
                replayer, session = free.pop(), self._quiet_session()
                future = timers.submit(
                    replayer.replay, session, self._baseline, b, timers.give_up, _best_of(done)
                )
                running[future] = job, point, replayer, folder

    def _start(self, options: ReplayOptions) -> Replayer:
        session = self._session
        started = self._stack.enter_context(replay.replayer(session.project, options, keeps_calls=True))
        started.warm_up(session, calls.require(session, self._baseline, options.calls))
        return started

    def _on_free_cards(self, first: Replayer, most: int) -> list[Replayer]:
        """A replayer for each idle card. A has a copy on each, so a point meets it on its own card."""
        if first.options.device:
            return [first]
        others = first.first.ask("list_free_cards", busy=BUSY_PERCENT)["cards"][: max(most - 1, 0)]
        if others:
            self._session.events.say("sweep", f"also timing on {', '.join(others)}")
        return [*(self._start(first.options._replace(device=card)) for card in others), first]

    def _draft(self, drafter: Drafter, job: _Job, folder: Path) -> Subject:
        request, events = with_values(self._session.request, job.values), self._session.events.fresh()
        with exclusive(request, events) as session, storage.logs(session):
            run = Rebuilding(session, self._steps._replace(draft=True, load=False), Hooks(), Timeline(), None)
            draft = drafter.draft(run, folder, whole=job.is_whole)
            b = subject.of_draft(session, draft, self._baseline, folder)
            # Now, as the next point changes the overlay.
            sources = b.sources(folder)
        return b._replace(sources=lambda _: sources)

    def _quiet_session(self) -> Session:
        """One for another thread, which must not share this one's caches nor its screen."""
        return Session.open(self._session.request, Events())

    def _announced(self, values: Combination, title: str) -> Point:
        shown = {name: secrets.shown(name, text) for (_, name), text in values.items()}
        self._session.events.say("sweep", f"{title}: {_in_words(shown)}")
        return Point(values=shown)

    def _require_unchanged(self) -> None:
        if pipeline.rebuild(self._session.request, self._steps, Events()).build != self._baseline.id:
            raise Failure(
                "edited", "the checkout changed during the sweep", "Undo that to resume, or sweep anew."
            )

    def _judged(self, point: Point, found: Replay) -> Point:
        for warning in found.warnings:
            self._session.events.warn(warning)
        self._session.events.say("verdict", f"{_in_words(point.values)}  {found.summary}")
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


class _Timers(futures.ThreadPoolExecutor):
    """The threads that wait for replays. Once the block is left, each gives up before its next call."""

    _is_over = False

    def give_up(self) -> None:
        if self._is_over:
            raise futures.CancelledError

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_over = True
        super().shutdown(wait, cancel_futures=cancel_futures)


def _best_of(points: Iterable[Point]) -> replay.Best:
    best: dict[tuple[str, str], float] = {}
    for shape in (shape for point in points for shape in point.shapes):
        best[shape.op, shape.arguments] = min(best.get((shape.op, shape.arguments), 0), shape.change or 0)
    return best


def _not_built(point: Point, error: Failure) -> Point:
    return replace(point, result="not built", detail=secrets.redact(error.message))


def _in_words(values: dict[str, str]) -> str:
    return " ".join(f"{name}={text}" for name, text in values.items())

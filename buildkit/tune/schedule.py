"""The order of a sweep's work: lanes draft the points, and each free card times the next that is ready."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

from buildkit.base import files, process
from buildkit.base.errors import BuildkitError, Failure
from buildkit.base.events import Activity, Events
from buildkit.model.replay import Replay
from buildkit.session import Session
from buildkit.tune.judge import Incomplete
from buildkit.tune.lanes import Lane, Order, Outcome, open_lanes
from buildkit.tune.other_nodes import RemoteCard, Unfit
from buildkit.tune.points import Card, Combination, Measurer, Point, with_values
from buildkit.tune.subject import Subject
from buildkit.tune.verdict import Best

_POLL_S = 0.02


class _Draft(NamedTuple):
    number: int
    b: Subject
    folder: Path


class Schedule:
    """Measures as drafts the combinations that are not `done`. `note` adds each point to that, by its number."""

    def __init__(
        self,
        measurer: Measurer,
        combinations: list[Combination],
        done: Mapping[int, Point],
        note: Callable[[int, Point], None],
    ) -> None:
        self._measurer, self._events = measurer, measurer.session.events
        self._combinations, self._done, self._note = combinations, done, note
        # A point goes through these in turn.
        self._waiting = [number for number in range(len(combinations)) if number not in done]
        self._drafting: dict[Lane, int] = {}
        self._ready: list[_Draft] = []
        self._timing: dict[futures.Future[Replay | None], tuple[_Draft, Card]] = {}
        # The points that need a whole draft.
        self._whole: set[int] = set()
        self._is_over = False

    def run(self, *, compiles: bool) -> None:
        measurer, count = self._measurer, len(self._waiting)
        self._free_cards = measurer.open_cards(count - 1)
        self._lanes = open_lanes(measurer.session, measurer.baseline, count if compiles else 1)
        with process.supervised(), contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            threads = stack.enter_context(futures.ThreadPoolExecutor(len(self._free_cards)))
            stack.callback(self._stop)
            while self._waiting or self._drafting or self._ready or self._timing:
                self._start_timing(threads)
                self._start_drafting(scratch)
                time.sleep(_POLL_S)
                self._collect_drafts()
                self._collect_times()

    def _needs_quiet(self, card: Card) -> bool:
        """Whether a compile would disturb its timing, as it does that of calls which run on the host."""
        drafter = self._measurer.drafter
        is_on_a_card = drafter and drafter.launches_kernels
        return not (is_on_a_card or isinstance(card, RemoteCard))

    def _start_drafting(self, scratch: str) -> None:
        if any(self._needs_quiet(card) for _, card in self._timing.values()):
            return
        is_draining = self._ready and any(map(self._needs_quiet, self._free_cards))
        for lane in self._lanes:
            has_room = len(self._ready) < len(self._lanes) + len(self._free_cards)
            if self._waiting and has_room and not is_draining and lane not in self._drafting:
                self._start(lane, self._waiting.pop(0), scratch)
        # A new lane may have the whole target to compile. The first does not wait for that.
        numbers = list(self._drafting.values())
        slow = [
            number
            for lane, number in self._drafting.items()
            if not lane.is_warm and numbers.count(number) == 1
        ]
        if slow and (is_draining or not self._waiting) and self._lanes[0] not in self._drafting:
            self._start(self._lanes[0], slow[0], scratch)

    def _start(self, lane: Lane, number: int, scratch: str) -> None:
        measurer, values = self._measurer, self._combinations[number]
        self._events.progress([Activity(f"the draft of {Point.of(values).label}", time.time())])
        unchanged, drafter = measurer.session.request, None if number in self._whole else measurer.drafter
        order = Order(with_values(unchanged, values), unchanged, measurer.steps, measurer.baseline, drafter)
        lane.start(order, Path(tempfile.mkdtemp(dir=scratch)))
        self._drafting[lane] = number

    def _collect_drafts(self) -> None:
        for lane, number in list(self._drafting.items()):
            if lane not in self._drafting or not (outcome := lane.outcome()):
                continue
            del self._drafting[lane]
            if isinstance(outcome.draft, BuildkitError) and not lane.is_warm:
                # It may be the lane that fails, as for want of a download.
                self._lanes.remove(lane)
                if number not in self._drafting.values():
                    self._waiting.insert(0, number)
                continue
            for other in [each for each, same in self._drafting.items() if same == number]:
                other.stop()
                del self._drafting[other]
            self._take_draft(number, outcome, lane.folder)

    def _take_draft(self, number: int, outcome: Outcome, folder: Path) -> None:
        point, draft = Point.of(self._combinations[number]), outcome.draft
        self._events.progress([])
        self._events.say("sweep", f"{number + 1} of {len(self._combinations)}: {point.label}")
        for event in outcome.said:
            self._events.pass_on(event)
        if self._measurer.drafter and outcome.drafter:
            self._measurer.drafter.learn_from(outcome.drafter)
        if isinstance(draft, Subject):
            self._ready.append(_Draft(number, draft, folder))
        elif isinstance(draft, Failure) and draft.kind != "edited":
            self._note(number, point.not_built(draft))
        else:
            raise draft

    def _start_timing(self, threads: futures.Executor) -> None:
        for card in list(self._free_cards):
            if not self._ready or (self._drafting and self._needs_quiet(card)):
                continue
            self._free_cards.remove(card)
            draft = self._ready.pop(0)
            self._timing[self._submit(threads, card, draft.b)] = draft, card

    def _submit(self, threads: futures.Executor, card: Card, b: Subject) -> futures.Future[Replay | None]:
        if not card:
            return threads.submit(lambda: None)
        # Another thread must share neither this one's caches nor its screen.
        session, best = Session.open(self._measurer.session.request, Events()), _best_of(self._done.values())
        return threads.submit(card.replay, session, self._measurer.baseline, b, self._give_up, best)

    def _collect_times(self) -> None:
        measurer = self._measurer
        for future in [each for each in self._timing if each.done()]:
            (number, b, folder), card = self._timing.pop(future)
            point = Point.of(self._combinations[number])
            self._free_cards.append(card)
            try:
                found = future.result()
            except Incomplete as lack:
                assert measurer.drafter
                if measurer.drafter.learn(measurer.session, lack):
                    self._whole.add(number)
                self._waiting.insert(0, number)
            except Unfit as reason:
                self._events.say("note", str(reason))
                self._free_cards.remove(card)
                self._waiting.insert(0, number)
            except Failure as error:
                if error.kind != "import":
                    raise
                self._note(number, point.not_built(error))
            else:
                self._note(number, measurer.finished(point, b, found, card))
            files.remove_tree(folder)

    def _give_up(self) -> None:
        if self._is_over:
            raise futures.CancelledError

    def _stop(self) -> None:
        self._is_over = True
        for lane in self._drafting:
            lane.stop()


def _best_of(points: Iterable[Point]) -> Best:
    best: dict[tuple[str, str], float] = {}
    for shape in (shape for point in points for shape in point.shapes):
        best[shape.op, shape.arguments] = min(best.get((shape.op, shape.arguments), 0), shape.change or 0)
    return best

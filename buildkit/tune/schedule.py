"""The order of a sweep's work: lanes draft the points, and each free card times the next that is ready."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from buildkit.base import files
from buildkit.base.errors import BuildkitError
from buildkit.model.replay import Replay
from buildkit.tune.lanes import Lane, Order, Outcome
from buildkit.tune.subject import Subject

Card = TypeVar("Card")
AnyCard = TypeVar("AnyCard", contravariant=True)
_POLL_S = 0.02


class Again(Exception):
    """A point must be drafted once more. If it `loses_card`, that card gets no further one."""

    def __init__(self, *, loses_card: bool = False) -> None:
        self.loses_card = loses_card


class Points(Protocol[AnyCard]):
    """The work that there is to do for each point, by its number."""

    def needs_quiet(self, card: AnyCard) -> bool:
        """Whether a compile would disturb its timing, as it does that of calls which run on the host."""

    def order(self, number: int) -> Order: ...

    def drafted(self, number: int, outcome: Outcome) -> None: ...

    def timing(self, card: AnyCard, b: Subject, give_up: Callable[[], None]) -> Callable[[], Replay | None]:
        """The function that replays a draft on this card, for another thread to run."""

    def timed(
        self, number: int, card: AnyCard, b: Subject, result: "futures.Future[Replay | None]"
    ) -> None: ...


@dataclass
class Schedule(Generic[Card]):
    points: Points[Card]
    waiting: list[int]
    lanes: list[Lane]
    cards: list[Card]
    _drafting: dict[Lane, int] = field(default_factory=dict)
    _ready: list[tuple[int, Subject, Path]] = field(default_factory=list)
    _timing: dict["futures.Future[Replay | None]", tuple[int, Subject, Path, Card]] = field(
        default_factory=dict
    )
    _is_over: bool = False

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            threads = stack.enter_context(futures.ThreadPoolExecutor(max(len(self.waiting), 1)))
            stack.callback(self._stop)
            while self.waiting or self._drafting or self._ready or self._timing:
                self._start_timing(threads)
                self._start_drafting(scratch)
                time.sleep(_POLL_S)
                self._collect_drafts()
                self._collect_times()

    def _start_drafting(self, scratch: str) -> None:
        busy = [card for *_, card in self._timing.values()]
        if any(map(self.points.needs_quiet, busy)):
            return
        is_draining = self._ready and any(map(self.points.needs_quiet, self.cards))
        for lane in self.lanes:
            has_room = len(self._ready) < len(self.lanes) + len(self.cards)
            if self.waiting and has_room and not is_draining and lane not in self._drafting:
                self._start(lane, self.waiting.pop(0), scratch)
        # A new lane may have the whole target to compile. The first does not wait for that.
        numbers = list(self._drafting.values())
        slow = [
            number
            for lane, number in self._drafting.items()
            if not lane.is_warm and numbers.count(number) == 1
        ]
        if slow and (is_draining or not self.waiting) and self.lanes[0] not in self._drafting:
            self._start(self.lanes[0], slow[0], scratch)

    def _start(self, lane: Lane, number: int, scratch: str) -> None:
        lane.start(self.points.order(number), Path(tempfile.mkdtemp(dir=scratch)))
        self._drafting[lane] = number

    def _collect_drafts(self) -> None:
        for lane, number in list(self._drafting.items()):
            if lane not in self._drafting or not (outcome := lane.outcome()):
                continue
            del self._drafting[lane]
            if isinstance(outcome.draft, BuildkitError) and not lane.is_warm:
                # It may be the lane that fails, as for want of a download.
                self.lanes.remove(lane)
                self.waiting[:0] = [number] * (number not in self._drafting.values())
                continue
            for other in [each for each, same in self._drafting.items() if same == number]:
                other.stop()
                del self._drafting[other]
            self.points.drafted(number, outcome)
            if isinstance(outcome.draft, Subject):
                self._ready.append((number, outcome.draft, lane.folder))

    def _start_timing(self, threads: futures.Executor) -> None:
        for card in list(self.cards):
            if not self._ready or (self._drafting and self.points.needs_quiet(card)):
                continue
            self.cards.remove(card)
            number, b, folder = self._ready.pop(0)
            self._timing[threads.submit(self.points.timing(card, b, self._give_up))] = number, b, folder, card

    def _collect_times(self) -> None:
        for future in [each for each in self._timing if each.done()]:
            number, b, folder, card = self._timing.pop(future)
            try:
                self.points.timed(number, card, b, future)
                self.cards.append(card)
            except Again as again:
                self.cards += [] if again.loses_card else [card]
                self.waiting.insert(0, number)
            files.remove_tree(folder)

    def _give_up(self) -> None:
        if self._is_over:
            raise futures.CancelledError

    def _stop(self) -> None:
        self._is_over = True
        for lane in self._drafting:
            lane.stop()

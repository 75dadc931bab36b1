"""Replays calls on two builds: are B's results A's, does B stay in bounds, and how much faster is it?"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from buildkit.base import process
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.model.replay import Call, Replay, ReplayOptions
from buildkit.project.resolve import Request
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune import calls, subject, verdict
from buildkit.tune.pair import BUSY_PERCENT, Pair
from buildkit.tune.sides import Edit, Workbench
from buildkit.tune.subject import Subject
from buildkit.tune.worker import DamagedData, Stopped

# A loaded build keeps its memory on the card for as long as the process lives.
_MOST_BUILDS = 20
# A save waits for the calls that B's process is placing ahead.
_MOST_AHEAD = 4


class FreeCards(msgspec.Struct, frozen=True):
    """The model of a worker's card, whether that is idle, and the other idle cards of that model."""

    model: str
    is_idle: bool
    others: list[str]


class Replayer:
    """Replays calls on pairs of builds, and keeps its workers from one replay to the next."""

    def __init__(self, bench: Workbench) -> None:
        self.bench, self.options, self.kernels = bench, bench.options, bench.kernels
        # The calls of functions that the next edit will probably reach, and their data.
        self._likely: tuple[list[Call], Path] = [], Path()

    def warm_up(self, session: Session, a: Record) -> None:
        """Checks that there are calls, and starts their workers. Those import torch while the caller compiles."""
        recording = calls.require(session, a, self.options.calls).recording
        self._end_the_last_b()
        recorded = recording.calls if recording else []
        has_functions = any(call.is_function for call in recorded)
        has_ops = not recorded or not all(call.is_function for call in recorded)
        if has_ops:
            self.bench.first.warm_up()
        if has_functions and (self.bench.first.keeps_calls or not has_ops):
            self.bench.view_of_a.warm_up()
            self.bench.view_of_b.warm_up()

    def free_cards(self) -> FreeCards:
        return msgspec.convert(self.bench.first.ask("list_free_cards", busy=BUSY_PERCENT), FreeCards)

    def rehearse(
        self,
        session: Session,
        a: Record,
        between_calls: Callable[[], None] = lambda: None,
        *,
        launchers: bool,
    ) -> set[str]:
        """Runs the chosen calls on a build, and returns the symbols of the kernels that it launches."""
        build = subject.of_build(session, a)
        with self._paired(session, a, build) as (pair, chosen):
            usable = [each for each in chosen.usable() if not each.inside]
            wanted = [each for each in usable if launchers or not each.is_launcher]
            profiled = pair.rehearse(wanted, chosen.data, between_calls)
        for path in build.libraries if profiled else ():
            with contextlib.suppress(BuildkitError):
                self.kernels.host_code(build.files[path])
        return {kernel.name for name in profiled for kernel in self.kernels.find(build, name)}

    def expect_an_edit(self, session: Session, a: Record) -> None:
        """Has the next B's process import what it can ahead, if functions were replayed. It does not wait."""
        self._end_the_last_b()
        of_a, of_b = self.bench.view_of_a, self.bench.view_of_b
        if of_a.loaded and not of_b.is_early:
            with contextlib.suppress(Stopped):
                of_b.import_ahead(session, subject.of_build(session, a), of_a)
                of_b.place_ahead(*self._likely)

    def replay(
        self,
        session: Session,
        a: Record,
        b: Subject,
        between_calls: Callable[[], None] = lambda: None,
        to_beat: verdict.Best | None = None,
    ) -> Replay:
        """Holds B against A. If B is a build, the result is stored with it.

        With something `to_beat`, it stops at a wrong call, and spends little time on a slower one.
        """
        with self._paired(session, a, b) as (pair, chosen):
            found = verdict.of(pair, chosen, between_calls, to_beat)
        if any(call.result == "stray" for call in found.calls):
            self.bench.first.close()
        if b.build not in (a.id, None):
            with session.events.optional(f"the result is not kept with {b.name}"):
                session.store.add_replay(found)
        return found

    @contextlib.contextmanager
    def _paired(self, session: Session, a: Record, b: Subject) -> Iterator[tuple[Pair, calls.Chosen]]:
        self._end_the_last_b()
        if len(self.bench.first.loaded) > _MOST_BUILDS:
            self.bench.first.close()
        with tempfile.TemporaryDirectory(prefix="buildkit-trace-") as scratch:
            pair = Pair(self.bench, Edit(session, subject.of_build(session, a), b), Path(scratch))
            with calls.chosen(session, a, self.options, pair.record_recipe) as chosen:
                try:
                    yield pair, chosen
                except DamagedData:
                    raise recordings.damaged(chosen.name) from None
                finally:
                    session.events.progress([])
                    self.bench.second.close()
                    if pair.function_calls:
                        self._likely = pair.function_calls[:_MOST_AHEAD], chosen.data

    def _end_the_last_b(self) -> None:
        """Ends the process of the last B's view. That takes half a second, for which its verdict need not wait."""
        if self.bench.view_of_b.loaded:
            self.bench.view_of_b.close()


@contextlib.contextmanager
def replayer(project: Project, options: ReplayOptions, *, keeps_calls: bool = False) -> Iterator[Replayer]:
    """A `Replayer`, whose workers end with the block."""
    bench = Workbench(project, options, keeps_calls=keeps_calls)
    with process.supervised(), contextlib.closing(bench):
        yield Replayer(bench)


@contextlib.contextmanager
def judging_against(
    request: Request, events: Events, word: str, options: ReplayOptions, show: Callable[[Replay], None]
) -> Iterator[Callable[[Session, Record], Replay]]:
    """`--against`: gives a function that replays a new build before its install, and refuses one that is not right."""
    session = Session.open(request, events)
    baseline = session.store.find(word)  # Now, as the new build may take that name.
    with replayer(session.project, options) as workers:
        workers.warm_up(session, baseline)

        def hold_against(session: Session, record: Record) -> Replay:
            found = workers.replay(session, baseline, subject.of_build(session, record))
            workers.warm_up(session, baseline)
            show(found)
            fate = "is the pinned one" if session.installer().holds(record) else "was not installed"
            if refusal := verdict.failure(found, options, f", and {fate}"):
                refusal.details |= {"build": record.id, "replay": found}
                raise refusal
            return found

        yield hold_against

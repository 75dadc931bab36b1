"""Replays calls on two builds: are B's results A's, does B stay in bounds, and how much faster is it?"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from buildkit.base import process
from buildkit.base.errors import BuildkitError, Failure, UsageError, some, suggest
from buildkit.base.events import Activity, Events
from buildkit.measure import noise
from buildkit.model.config import CheckConfig
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.model.replay import RESULTS, Call, CallResult, Replay, ReplayOptions, SkippedCall, name_of
from buildkit.probes.ops import op_names
from buildkit.project.resolve import Request
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.store import recordings
from buildkit.tune import calls, subject
from buildkit.tune.pair import BUSY_PERCENT, NOT_REACHED, Incomplete, LeftOut, Pair, Workbench
from buildkit.tune.reach import KernelIndex, Reach, edited_files
from buildkit.tune.sides import Edit
from buildkit.tune.subject import Subject
from buildkit.tune.view_worker import ViewWorker
from buildkit.tune.worker import DamagedData, ReplayWorker, Stopped
from buildkit.workers.channel import WorkerSetup

# A loaded build keeps its memory on the card for as long as the process lives.
_MOST_BUILDS = 20
# A save waits for the calls that B's process is placing ahead.
_MOST_AHEAD = 4
# By a call's op and arguments, the best change that a sweep has seen of it.
Best = Mapping[tuple[str, str], float]


class FreeCards(msgspec.Struct, frozen=True):
    """The model of a worker's card, whether that is idle, and the other idle cards of that model."""

    model: str
    is_idle: bool
    others: list[str]


class Replayer:
    """Replays calls on pairs of builds, and keeps its workers from one replay to the next."""

    def __init__(self, project: Project, options: ReplayOptions, *, keeps_calls: bool = False) -> None:
        python, imports = project.python.executable, project.preset.device.imports
        service = WorkerSetup(python, project.service_env, imports, options.device, options.timeout)
        self.first, self.second = ReplayWorker(service), ReplayWorker(service)
        self.views = ViewWorker(service), ViewWorker(service)
        self.options, self.kernels = options, KernelIndex(Cache(str(project.work.cache)))
        self._bench = Workbench(
            self.first, self.second, self.views, self.kernels, options, {}, keeps_calls, {}
        )
        # The calls of functions that the next edit will probably reach, and their data.
        self._likely: tuple[list[Call], Path] = [], Path()

    def warm_up(self, session: Session, source: object) -> None:
        """Starts the workers that calls from this source will need. They import torch while the caller compiles."""
        self._end_the_last_b()
        recorded = recordings.load(session.store, source).calls if isinstance(source, str) else []
        if not recorded or not all(call.is_function for call in recorded):
            self.first.warm_up()
        if recorded and (self._bench.keeps_calls or all(call.is_function for call in recorded)):
            for worker in self.views if any(call.is_function for call in recorded) else ():
                worker.warm_up()

    def free_cards(self) -> FreeCards:
        return msgspec.convert(self.first.ask("list_free_cards", busy=BUSY_PERCENT), FreeCards)

    def close(self) -> None:
        for worker in (self.first, self.second, *self.views):
            worker.close()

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
        with self._paired(session, a, build) as (pair, source):
            chosen = _chosen(source, self.options)
            usable = [each for each in chosen if _has(build, each) and not each.lacks]
            usable = [each for each in usable if not each.inside and (launchers or not each.is_launcher)]
            usable = [each for each in usable if not _check_for(session, each.op, chosen).skip]
            profiled = pair.rehearse(usable, source.data, between_calls)
        for path in build.libraries if profiled else ():
            with contextlib.suppress(BuildkitError):
                self.kernels.host_code(build.files[path])
        return {kernel.name for name in profiled for kernel in self.kernels.find(build, name)}

    def expect_an_edit(self, session: Session, a: Record) -> None:
        """Has the next B's process import what it can ahead, if functions were replayed. It does not wait."""
        self._end_the_last_b()
        of_a, of_b = self.views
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
        to_beat: Best | None = None,
    ) -> Replay:
        """Holds B against A. If B is a build, the result is stored with it.

        With something `to_beat`, it stops at a wrong call, and spends little time on a slower one.
        """
        with self._paired(session, a, b) as (pair, source):
            found = _verdict(pair, source, session, self.options, between_calls, to_beat)
        if any(call.result == "stray" for call in found.calls):
            self.first.close()
        if b.build not in (a.id, None):
            with session.events.optional(f"the result is not kept with {b.name}"):
                session.store.add_replay(found)
        return found

    @contextlib.contextmanager
    def _paired(self, session: Session, a: Record, b: Subject) -> Iterator[tuple[Pair, calls.CallSource]]:
        self._end_the_last_b()
        if len(self.first.loaded) > _MOST_BUILDS:
            self.first.close()
        with tempfile.TemporaryDirectory(prefix="buildkit-trace-") as scratch:
            pair = Pair(self._bench, Edit(session, subject.of_build(session, a), b), Path(scratch))
            with calls.chosen(session, a, self.options.calls, pair.record_recipe) as source:
                try:
                    yield pair, source
                except DamagedData:
                    raise recordings.damaged(source.name) from None
                finally:
                    session.events.progress([])
                    self.second.close()
                    if pair.function_calls:
                        self._likely = pair.function_calls[:_MOST_AHEAD], source.data

    def _end_the_last_b(self) -> None:
        """Its process takes half a second to end, for which its own verdict need not wait."""
        if self.views[1].loaded:
            self.views[1].close()


@contextlib.contextmanager
def replayer(project: Project, options: ReplayOptions, *, keeps_calls: bool = False) -> Iterator[Replayer]:
    """A `Replayer`, whose workers end with the block."""
    started = Replayer(project, options, keeps_calls=keeps_calls)
    with process.supervised(), contextlib.closing(started):
        yield started


def _verdict(
    pair: Pair,
    source: calls.CallSource,
    session: Session,
    options: ReplayOptions,
    between_calls: Callable[[], None],
    to_beat: Best | None,
) -> Replay:
    """Replays the chosen calls, and says what they prove. Not checked is not passed."""
    a, b, chosen = pair.edit.a, pair.edit.b, _chosen(source, options)
    checks = {op: _check_for(session, op, chosen) for op in {call.op for call in chosen}}
    # Per op, why none of its calls is replayed.
    barred = {call.op: f"{a.name} has no such op" for call in chosen if not _has(a, call)}
    barred |= {op: "the config says to skip it" for op, check in checks.items() if check.skip}
    if any(call.is_function and not call.lacks for call in chosen):
        barred |= {call.op: NOT_REACHED for call in chosen if not _may_reach(pair.edit, call)}
    pair.prepare([call for call in chosen if not (call.lacks or call.op in barred)])

    if b.left_out and not (pair.edit.reach.has_changes or pair.edit.reach.unfollowed):
        raise Incomplete("the edit changes none of the compiled instances")

    results, skipped = list[CallResult](), list[SkippedCall]()
    for number, call in enumerate(sorted(chosen, key=lambda call: bool(call.inside)), 1):
        session.events.progress([Activity(f"{call.op}, call {number} of {len(chosen)}", time.time())])
        between_calls()
        pair.to_beat = None if to_beat is None else to_beat.get((call.op, call.in_words), 0)
        try:
            if reason := barred.get(call.op) or call.lacks:
                raise LeftOut(reason)
            if call.inside and _stands_for_its_calls(call.inside, chosen, results):
                raise LeftOut(f"it is judged as part of {call.inside}")
            results.append(pair.replay(call, source.data, checks[call.op]))
        except LeftOut as left_out:
            skipped.append(SkippedCall(call.op, call.in_words, call.count, left_out.reason))
            if left_out.ends_workers:
                barred[call.op] = left_out.reason
        if to_beat is not None and results and RESULTS.index(results[-1].result) > RESULTS.index("unproven"):
            break

    if a.build != b.build and a.digests == b.digests and not edited_files(a, b):
        pair.edit.warn(f"{a.name} and {b.name} have the same libraries")
    reason = _why_unproven(pair, results, skipped, is_chosen=bool(options.ops))
    result = max([call.result for call in results] + ["unproven" if reason else "same"], key=RESULTS.index)
    if b.left_out and RESULTS.index(result) <= RESULTS.index("unproven"):
        _require_enough(pair.edit.reach, is_chosen=bool(options.ops))
    assert a.build
    return Replay(
        a=a.build,
        b=b.build,
        recording=source.name,
        created=time.time(),
        cache=options.cache,
        processes=pair.processes,
        result=result,
        reason=reason if result == "unproven" else "",
        calls=results,
        skipped=skipped,
        warnings=list(pair.edit.warnings),
        **msgspec.structs.asdict(noise.total(results)),
    )


def _stands_for_its_calls(function: str, chosen: list[Call], results: list[CallResult]) -> bool:
    """Whether each call of a function was judged, so exactly that those which it makes can show no more."""
    judged = [
        each for each in results if each.op == function and each.result != "unproven" and each.deterministic
    ]
    return 0 < len(judged) == sum(call.op == function for call in chosen)


def _may_reach(edit: Edit, call: Call) -> bool:
    """Whether the edit is of a kind that the call could run. The ops that a launcher calls are recorded too."""
    is_in_files = bool(edited_files(edit.a, edit.b))
    if not call.is_function:
        return edit.is_in_a_library or not is_in_files
    return is_in_files or not (call.is_launcher and edit.is_in_a_library)


def _has(build: Subject, call: Call) -> bool:
    """Whether a build may have a call's op. Only importing it tells whether it has a function."""
    return call.is_function or call.op in build.ops


def _require_enough(reach: Reach, *, is_chosen: bool) -> None:
    """Leaves it to a whole draft to say that an edit has not run: one with fewer instances may differ by that alone."""
    reason = reach.why_unproven(is_chosen=is_chosen)
    if (reason or not reach.has_changes) and reason not in reach.unfollowed:
        raise Incomplete("the launched instances do not show all of the edit")


def _chosen(source: calls.CallSource, options: ReplayOptions) -> list[Call]:
    ops = {call.op for call in source.calls}
    for pattern in options.ops:
        if not any(op_names.matches(op, [pattern]) for op in ops):
            message = f"'{source.name}' has no call of an op that matches {pattern}"
            raise UsageError("no-calls", message, suggest(pattern, (op.rpartition(":")[2] for op in ops)))
    return [call for call in source.calls if op_names.matches(call.op, options.ops or ["*"])]


def _check_for(session: Session, op: str, chosen: list[Call]) -> CheckConfig:
    tables = session.project.config.check.items()
    check = next((table for pattern, table in tables if op_names.matches(op, [pattern])), CheckConfig())
    arguments = {name for call in chosen if call.op == op for name in call.arguments}
    for name in check.scratch:
        if arguments and name not in arguments:
            message = f"check: scratch: {op} has no argument '{name}'"
            raise UsageError("config", message, suggest(name, arguments))
    return check


def _why_unproven(pair: Pair, results: list[CallResult], skipped: list[SkippedCall], is_chosen: bool) -> str:
    for call in results:
        if call.result == "unproven":
            return f"{call.op}({call.arguments}): {call.reason}"
    reason = pair.edit.reach.why_unproven(is_chosen=is_chosen)
    if reason in pair.edit.reach.unfollowed:
        return reason
    if pair.edit.python:
        reason = reason or pair.edit.python.why_unproven(is_chosen=is_chosen)
    elif results and pair.edit.has_functions and (edited := edited_files(pair.edit.a, pair.edit.b)):
        # Every function was left out untried, as it had ended A's worker in an earlier replay.
        reason = reason or f"the edit changes {some(sorted(edited), 3)}, which no judged call has used"
    if not (reason or results):
        reason = "no call was judged"
    causes = dict.fromkeys(f"{call.op}: {call.reason}" for call in skipped if call.reason != NOT_REACHED)
    return f"{reason}. Left out were calls of {some(causes, 2)}" if reason and causes else reason


def failure(replay: Replay, options: ReplayOptions, consequence: str = "") -> Failure | None:
    """The error for a build that is unproven, not right or too slow."""
    name, most = name_of(replay.b), options.max_slowdown
    if replay.result == "unproven":
        hint = "Record a program that calls that code with real data. Or with --op, ask only about some ops."
        return Failure("unproven", f"{name} is unproven{consequence}: {replay.reason}", hint)
    if replay.is_right and most is not None:
        if replay.change is None or replay.margin is None:
            return Failure("unproven", f"{name} could not be timed{consequence}", "Leave out --max-slowdown.")
        if replay.change - replay.margin > most:
            message = f"{name} is too slow{consequence}: {replay.in_words} against build {replay.a}"
            return Failure("slower", message, f"--max-slowdown allows {most:g}%.")
    if replay.is_right:
        return None
    call = next(call for call in replay.calls if call.result == replay.result)
    message = f"{name} is not right{consequence}: {call.op}({call.arguments}): {call.result}: {call.detail}"
    hint = f"`buildkit diff {replay.a} {replay.b}` shows what differs."
    if replay.b is None:
        hint = f"That is a draft's verdict. If you doubt it, `buildkit rebuild --against {replay.a}` judges a build."
    return Failure("wrong", message, hint)


@contextlib.contextmanager
def judging_against(
    request: Request, events: Events, word: str, options: ReplayOptions, show: Callable[[Replay], None]
) -> Iterator[Callable[[Session, Record], Replay]]:
    """`--against`: gives a function that replays a new build before its install, and refuses one that is not right."""
    session = Session.open(request, events)
    baseline = session.store.find(word)  # Now, as the new build may take that name.
    source = calls.require(session, baseline, options.calls)
    with replayer(session.project, options) as workers:
        workers.warm_up(session, source)

        def hold_against(session: Session, record: Record) -> Replay:
            found = workers.replay(session, baseline, subject.of_build(session, record))
            workers.warm_up(session, source)
            show(found)
            fate = "is the pinned one" if session.installer().holds(record) else "was not installed"
            if refusal := failure(found, options, f", and {fate}"):
                refusal.details |= {"build": record.id, "replay": found}
                raise refusal
            return found

        yield hold_against

"""Replays calls on two builds: are B's results A's, does B stay in bounds, and how much faster is it?"""

import contextlib
import time
from collections.abc import Callable, Iterator

import msgspec

from buildkit.base import process
from buildkit.base.errors import Failure, UsageError, some, suggest
from buildkit.base.events import Activity, Events
from buildkit.measure import noise
from buildkit.model.config import CheckConfig
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.model.replay import (
    RESULTS,
    Call,
    CallResult,
    Replay,
    ReplayOptions,
    Result,
    SkippedCall,
    name_of,
)
from buildkit.probes.ops import op_names
from buildkit.project.resolve import Request
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.store import recordings
from buildkit.tune import calls, subject
from buildkit.tune import calls as call_sources
from buildkit.tune.calls import CallSource
from buildkit.tune.pair import NOT_REACHED, LeftOut, Pair, Workbench
from buildkit.tune.reach import KernelIndex
from buildkit.tune.subject import Subject
from buildkit.tune.worker import DamagedData, ReplayWorker
from buildkit.workers.channel import WorkerSetup

# MERGED Replays a recording's calls on a pair of builds, and says what they prove. Not checked is not passed.


def _verdict(pair: Pair, source: CallSource, session: Session, options: ReplayOptions) -> Replay:
    a, b, known = pair.a, pair.b, pair.a.ops
    calls = _chosen(source, options)
    checks = {op: _check_for(session, op, calls) for op in {call.op for call in calls}}
    # Per op, why none of its calls is replayed.
    barred = {op: f"{a.name} has no such op" for op in checks if op not in known}
    barred |= {op: "the config says to skip it" for op, check in checks.items() if check.skip}
    pair.prepare({call.op for call in calls if not (call.lacks or call.op in barred)})

    results, skipped = [], []
    for number, call in enumerate(calls, 1):
        session.events.progress([Activity(f"{call.op}, call {number} of {len(calls)}", time.time())])
        reason = barred.get(call.op) or call.lacks
        try:
            results += [] if reason else [pair.replay(call, source.data, checks[call.op])]
        except LeftOut as left_out:
            reason = left_out.reason
            barred |= {call.op: reason} if left_out.ends_workers else {}
        skipped += [SkippedCall(call.op, call.in_words, call.count, reason)] if reason else []

    if a.build != b.build and a.digests == b.digests:
        pair.warn(f"{a.name} and {b.name} have the same libraries")
    reason = _why_unproven(pair, results, skipped, options)
    least: Result = "unproven" if reason else "same"
    result = max([least, *(call.result for call in results)], key=RESULTS.index)
    assert a.build
    return Replay(
        a=a.build,
        b=b.build,
        recording=source.name,
        created=time.time(),
        cache=options.cache,
        processes=1 if pair.is_shared else 2,
        result=result,
        reason=reason if result == "unproven" else "",
        calls=results,
        skipped=skipped,
        warnings=list(pair.warnings),
        **msgspec.structs.asdict(noise.total(results)),
    )


def _chosen(source: CallSource, options: ReplayOptions) -> list[Call]:
    ops = {call.op for call in source.calls}
    for pattern in options.ops:
        if not any(op_names.matches(op, [pattern]) for op in ops):
            message = f"'{source.name}' has no call of an op that matches {pattern}"
            raise UsageError("no-calls", message, suggest(pattern, (op.partition("::")[2] for op in ops)))
    return [call for call in source.calls if op_names.matches(call.op, options.ops or ["*"])]


def _check_for(session: Session, op: str, calls: list[Call]) -> CheckConfig:
    tables = session.project.config.check
    check = next(
        (table for pattern, table in tables.items() if op_names.matches(op, [pattern])), CheckConfig()
    )
    arguments = {name for call in calls if call.op == op for name in call.arguments}
    for name in check.scratch if arguments else ():
        if name not in arguments:
            raise UsageError(
                "config", f"check: scratch: {op} has no argument '{name}'", suggest(name, arguments)
            )
    return check


def _why_unproven(
    pair: Pair, results: list[CallResult], skipped: list[SkippedCall], options: ReplayOptions
) -> str:
    if call := next((call for call in results if call.result == "unproven"), None):
        return f"{call.op}({call.arguments}): {call.reason}"
    reason = pair.reach.why_unproven(is_chosen=bool(options.ops))
    if reason in pair.reach.unfollowed:
        return reason
    if not (reason or results):
        reason = "no call was judged"
    causes = dict.fromkeys(f"{call.op}: {call.reason}" for call in skipped if call.reason != NOT_REACHED)
    return f"{reason}. Left out were calls of {some(causes, 2)}" if reason and causes else reason


# A loaded build keeps its memory on the card for as long as the process lives.
_MOST_BUILDS = 20


class Replayer:
    """Keeps its workers between replays."""

    def __init__(self, project: Project, options: ReplayOptions) -> None:
        imports = project.preset.device.imports
        service = WorkerSetup(
            project.python.executable, project.service_env, imports, options.device, options.timeout
        )
        self.options = options
        self.first, self.second = ReplayWorker(service), ReplayWorker(service)
        self._bench = Workbench(self.first, self.second, KernelIndex(Cache(str(project.work.cache))), options)

    def replay(self, session: Session, a: Record, b: Subject) -> Replay:
        """Holds B against A. If B is a build, the result is stored with it."""
        if len(self.first.loaded) > _MOST_BUILDS:
            self.first.close()
        first = subject.of_build(session, a)
        with (
            contextlib.closing(Pair(self._bench, session, first, b)) as pair,
            call_sources.chosen(session, a, self.options.calls, pair.cook) as source,
        ):
            try:
                found = _verdict(pair, source, session, self.options)
            except DamagedData:
                raise recordings.damaged(source.name) from None
            finally:
                session.events.progress([])
        if any(call.result == "stray" for call in found.calls):
            self.first.close()
        self.second.close()
        if b.build not in (a.id, None):
            with session.events.optional(f"the result is not kept with {b.name}"):
                session.store.add_replay(found)
        return found


@contextlib.contextmanager
def replayer(project: Project, options: ReplayOptions) -> Iterator[Replayer]:
    """Its worker imports torch from now on."""
    made = Replayer(project, options)
    with process.supervised(), contextlib.closing(made.first), contextlib.closing(made.second):
        made.first.warm_up()
        yield made


def failure(replay: Replay, options: ReplayOptions, consequence: str = "") -> Failure | None:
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
    finding = f"{call.op}({call.arguments}): {call.result}: {call.detail}"
    message = f"{name_of(replay.b)} is not right{consequence}: {finding}"
    hint = f"`buildkit diff {replay.a} {replay.b}` shows what differs."
    if replay.b is None:
        hint = f"That is a draft's verdict. If you doubt it, `buildkit rebuild --against {replay.a}` judges a build."
    return Failure("wrong", message, hint)


# MERGED `--against`: replays calls on each new build before it is installed, and refuses one that is not right.


@contextlib.contextmanager
def judging_against(
    request: Request, events: Events, word: str, options: ReplayOptions, show: Callable[[Replay], None]
) -> Iterator[Callable[[Session, Record], Replay]]:
    """`word` is looked up now, as the new build may take that name."""
    session = Session.open(request, events)
    baseline = session.store.find(word)
    calls.require(session, baseline, options.calls)
    with replayer(session.project, options) as workers:

        def hold_against(session: Session, record: Record) -> Replay:
            found = workers.replay(session, baseline, subject.of_build(session, record))
            workers.first.warm_up()
            show(found)
            is_pinned = session.installer().holds(record)
            if refusal := failure(
                found, options, ", and is the pinned one" if is_pinned else ", and was not installed"
            ):
                refusal.details |= {"build": record.id, "replay": found}
                raise refusal
            return found

        yield hold_against

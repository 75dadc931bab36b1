"""Replays a recording's calls on a pair of builds, and says what they prove. Not checked is not passed."""

import time

import msgspec

from buildkit.base.errors import UsageError, some, suggest
from buildkit.base.events import Activity
from buildkit.model.config import CheckConfig
from buildkit.model.replay import RESULTS, Call, CallResult, Replay, ReplayOptions, Result, SkippedCall
from buildkit.probes.ops import op_names
from buildkit.session import Session
from buildkit.tune import margins
from buildkit.tune.calls import CallSource
from buildkit.tune.pair import NOT_REACHED, LeftOut, Pair


def of(pair: Pair, source: CallSource, session: Session, options: ReplayOptions) -> Replay:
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
        **msgspec.structs.asdict(margins.total(results)),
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

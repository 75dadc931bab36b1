"""What the replayed calls prove about build B. Not checked is not passed."""

import time
from collections.abc import Callable, Mapping

import msgspec

from buildkit.base.errors import Failure, some
from buildkit.base.events import Activity
from buildkit.measure import noise
from buildkit.model.replay import RESULTS, Call, CallResult, Replay, ReplayOptions, SkippedCall, name_of
from buildkit.tune.calls import Chosen
from buildkit.tune.judge import NOT_REACHED, Incomplete, LeftOut
from buildkit.tune.pair import Pair
from buildkit.tune.reach import Reach
from buildkit.tune.sides import Edit

# By a call's op and arguments, the best change that a sweep has seen of it.
Best = Mapping[tuple[str, str], float]


def of(pair: Pair, chosen: Chosen, between_calls: Callable[[], None], to_beat: Best | None) -> Replay:
    """Replays the chosen calls, and says what they prove."""
    edit, options = pair.edit, pair.bench.options
    a, b, is_chosen = edit.a, edit.b, bool(options.ops)
    if any(call.is_function and not call.lacks for call in chosen.calls):
        unreached = {call.op: NOT_REACHED for call in chosen.calls if not _may_reach(edit, call)}
        chosen = chosen._replace(barred=chosen.barred | unreached)
    pair.prepare(chosen.usable())
    if b.left_out and not (edit.reach.has_changes or edit.reach.unfollowed):
        raise Incomplete("the edit changes none of the compiled instances")

    results, skipped = _replay_each(pair, chosen, between_calls, to_beat)
    if a.build != b.build and a.digests == b.digests and not edit.files:
        edit.warn(f"{a.name} and {b.name} have the same libraries")
    reason = _why_unproven(edit, results, skipped, is_chosen=is_chosen)
    result = max([call.result for call in results] + ["unproven" if reason else "same"], key=RESULTS.index)
    if b.left_out and not _is_wrong(result):
        _require_enough(edit.reach, is_chosen=is_chosen)
    assert a.build
    return Replay(
        a=a.build,
        b=b.build,
        recording=chosen.name,
        created=time.time(),
        cache=options.cache,
        processes=pair.processes,
        result=result,
        reason=reason if result == "unproven" else "",
        calls=results,
        skipped=skipped,
        warnings=list(edit.warnings),
        **msgspec.structs.asdict(noise.total(results)),
    )


def _replay_each(
    pair: Pair, chosen: Chosen, between_calls: Callable[[], None], to_beat: Best | None
) -> tuple[list[CallResult], list[SkippedCall]]:
    results, skipped = list[CallResult](), list[SkippedCall]()
    events, calls, barred = pair.edit.session.events, chosen.calls, dict(chosen.barred)
    for number, call in enumerate(sorted(calls, key=lambda call: bool(call.inside)), 1):
        events.progress([Activity(f"{call.op}, call {number} of {len(calls)}", time.time())])
        between_calls()
        best = None if to_beat is None else to_beat.get((call.op, call.in_words), 0)
        try:
            if reason := barred.get(call.op) or call.lacks:
                raise LeftOut(reason)
            if call.inside and _stands_for_its_calls(call.inside, calls, results):
                raise LeftOut(f"it is judged as part of {call.inside}")
            results.append(pair.replay(call, chosen.data, chosen.checks[call.op], best))
        except LeftOut as left_out:
            skipped.append(SkippedCall(call.op, call.in_words, call.count, left_out.reason))
            if left_out.ends_workers:
                barred[call.op] = left_out.reason
        if to_beat is not None and results and _is_wrong(results[-1].result):
            break
    return results, skipped


def _is_wrong(result: str) -> bool:
    return RESULTS.index(result) > RESULTS.index("unproven")


def _stands_for_its_calls(function: str, chosen: list[Call], results: list[CallResult]) -> bool:
    """Whether each call of a function was judged, so exactly that those which it makes can show no more."""
    judged = [
        each for each in results if each.op == function and each.result != "unproven" and each.deterministic
    ]
    return 0 < len(judged) == sum(call.op == function for call in chosen)


def _may_reach(edit: Edit, call: Call) -> bool:
    """Whether the edit is of a kind that the call could run. The ops that a launcher calls are recorded too."""
    if not call.is_function:
        return edit.is_in_a_library or not edit.files
    return bool(edit.files) or not (call.is_launcher and edit.is_in_a_library)


def _require_enough(reach: Reach, *, is_chosen: bool) -> None:
    """Leaves it to a whole draft to say that an edit has not run: one with fewer instances may differ by that alone."""
    reason = reach.why_unproven(is_chosen=is_chosen)
    if (reason or not reach.has_changes) and reason not in reach.unfollowed:
        raise Incomplete("the launched instances do not show all of the edit")


def _why_unproven(
    edit: Edit, results: list[CallResult], skipped: list[SkippedCall], *, is_chosen: bool
) -> str:
    for call in results:
        if call.result == "unproven":
            return f"{call.op}({call.arguments}): {call.reason}"
    reason = edit.reach.why_unproven(is_chosen=is_chosen)
    if reason in edit.reach.unfollowed:
        return reason
    if edit.python:
        reason = reason or edit.python.why_unproven(is_chosen=is_chosen)
    elif results and edit.has_functions and edit.files:
        # Every function was left out untried, as it had ended A's worker in an earlier replay.
        reason = reason or f"the edit changes {some(edit.files, 3)}, which no judged call has used"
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
        untimed = dict.fromkeys(call.op for call in replay.calls if call.change is None)
        if untimed or replay.change is None or replay.margin is None:
            message = f"{name} could not be timed{consequence}: {some(untimed, 3)}"
            return Failure("unproven", message, "Leave out --max-slowdown, or choose other ops with --op.")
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

"""Shows a replay, and makes `ReplayOptions` of the command line: for `try`, `compare`, `sweep` and `--against`."""

import functools
from collections import Counter
from typing import Any

import click

from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.cli import output
from buildkit.cli.invocation import Function, how_to_replay
from buildkit.model.replay import CallResult, Replay, ReplayOptions, Timing, name_of

NAMES = ReplayOptions._fields
_MOST_ROWS = 30


def replay_options(function: Function) -> Function:
    """Adds the options of a replay, and passes them on as `replaying`."""

    @functools.wraps(function)
    def gathered(*args: Any, **given: Any) -> None:
        replaying = ReplayOptions(*map(given.pop, NAMES))
        function(*args, replaying=replaying, **given)

    return how_to_replay(gathered)


def show(replay: Replay, *, err: bool = False) -> None:
    """Prints a replay: first the calls that are not right, and then those that take the most time."""
    calls = sorted(replay.calls, key=lambda call: (_is_right(call), -call.count * (call.a_seconds or 0)))
    shown = calls[:_MOST_ROWS]
    if shown:
        heading = ["op", "calls", "result", f"build {replay.a}", name_of(replay.b), "arguments"]
        output.print_table(heading, [_row(call) for call in shown], err=err)
    lines = [("", f"and {len(calls) - _MOST_ROWS} more, which --json lists")] * (len(calls) > _MOST_ROWS)
    lines += [(call.result, f"{call.op}: {call.detail}") for call in shown if not _is_right(call)]
    for reason, count in Counter(call.reason for call in replay.skipped).most_common(3):
        ops = dict.fromkeys(call.op.rpartition(":")[2] for call in replay.skipped if call.reason == reason)
        lines.append(("left out", f"{plural(count, 'call')} of {some(ops, 3)}: {reason}"))
    launched = {kernel.name: kernel for call in calls for kernel in call.kernels}.values()
    for kernel in sorted(launched, key=lambda kernel: not kernel.changed)[:5]:
        figures = {"registers": kernel.registers, "spills": kernel.spills}
        figures |= {"scratch": kernel.scratch, "LDS": kernel.lds}
        described = ", ".join(f"{name} {value}" for name, value in figures.items() if value is not None)
        state = f"changed{kernel.moved and ': '}{kernel.moved}" if kernel.changed else "unchanged"
        lines.append(("ran", f"{kernel.name}  {described}  ({state})"))
    for label, text in [*lines, ("verdict", f"{name_of(replay.b)}  {replay.summary}")]:
        output.say(label, text, err=err)


def _row(call: CallResult) -> list[str]:
    time = f"{call.a_seconds * 1e6:,.1f} µs" if call.a_seconds else ""
    return [call.op.rpartition(":")[2], str(call.count), _result(call), time, _speed(call), call.arguments]


def _speed(timing: Timing) -> str:
    if timing.within_noise or not timing.change:
        return timing.in_words
    return click.style(timing.in_words, fg="green" if timing.change < 0 else "red")


def _is_right(call: CallResult) -> bool:
    return call.result in ("same", "close")


def _result(call: CallResult) -> str:
    if not _is_right(call):
        return click.style(call.result.upper(), fg="red", bold=True)
    error = f" {call.error:.1e}" if call.error else ""
    return call.result + error + ("" if call.deterministic else " (not deterministic)")

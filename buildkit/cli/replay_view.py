"""The options and the report that `compare --calls`, `--against` and `sweep` share."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.cli import output
from buildkit.cli.invocation import (
    Function,
    build_option,
    refuse_options,
    repeatable,
    timeout_option,
    together,
)

if TYPE_CHECKING:
    from buildkit.base.events import Events
    from buildkit.model.record import Record
    from buildkit.model.replay import CallResult, Replay, Timing
    from buildkit.project.resolve import Request
    from buildkit.session import Session

NAMES = ("calls", "cache", "device", "timeout", "ops", "max_slowdown")
_CACHE = "Time each call with the device's cache warm, as is the default, or emptied."
_SLOWDOWN = "Refuse a build that is slower by more than this, beyond the margin."
_with_options = together(
    click.option("--calls", metavar="NAME", help="The recording to replay, or an operator of the catalogue."),
    click.option("--cache", type=click.Choice(["warm", "cold"]), default="warm", help=_CACHE),
    click.option("--device", default="", help="Where to replay, as torch names it: cuda:1. Detected."),
    timeout_option,
    repeatable("--op", "ops", metavar="PATTERN", help="Replay and judge only these ops or functions."),
    click.option("--max-slowdown", type=click.FloatRange(0), metavar="PERCENT", help=_SLOWDOWN),
)
_MOST_ROWS = 30


class Against(NamedTuple):
    """What `--against` and the replay's options ask for."""

    build: str | None
    how: dict[str, Any]

    def judge(
        self, request: "Request", events: "Events"
    ) -> contextlib.AbstractContextManager["Callable[[Session, Record], Replay] | None"]:
        if not self.build:
            return contextlib.nullcontext()
        from buildkit.model.replay import ReplayOptions
        from buildkit.tune import replay

        shown = functools.partial(show, err=True)
        return replay.judging_against(request, events, self.build, ReplayOptions(**self.how), shown)


def replay_options(function: Function) -> Function:
    """Adds the options of a replay, and passes them on as `replaying`."""

    @functools.wraps(function)
    def gathered(*args: Any, **given: Any) -> None:
        from buildkit.model.replay import ReplayOptions

        replaying = ReplayOptions(*map(given.pop, NAMES))
        function(*args, replaying=replaying, **given)

    return _with_options(gathered)


def against_options(function: Function) -> Function:
    """Adds `--against` and those options, as `against`. It imports nothing: a rebuild may have nothing to do."""

    @functools.wraps(function)
    def gathered(*args: Any, **given: Any) -> None:
        against = Against(given.pop("against"), {name: given.pop(name) for name in NAMES})
        if not against.build:
            refuse_options(NAMES, "needs --against BUILD")
        function(*args, against=against, **given)

    text = "Replay the latest recording on the new build and this one, and install only if it is right."
    return build_option("--against", help=text)(_with_options(gathered))


def show(replay: "Replay", *, err: bool = False) -> None:
    """Prints a replay: first the calls that are not right, and then those that take the most time."""
    from buildkit.model.replay import name_of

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


def _row(call: "CallResult") -> list[str]:
    time = f"{call.a_seconds * 1e6:,.1f} µs" if call.a_seconds else ""
    return [call.op.rpartition(":")[2], str(call.count), _result(call), time, _speed(call), call.arguments]


def _speed(timing: "Timing") -> str:
    if timing.within_noise or not timing.change:
        return timing.in_words
    return click.style(timing.in_words, fg="green" if timing.change < 0 else "red")


def _is_right(call: "CallResult") -> bool:
    return call.result in ("same", "close")


def _result(call: "CallResult") -> str:
    if not _is_right(call):
        return click.style(call.result.upper(), fg="red", bold=True)
    error = f" {call.error:.1e}" if call.error else ""
    return call.result + error + ("" if call.deterministic else " (not deterministic)")

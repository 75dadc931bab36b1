"""`buildkit rebuild`; `watch`, which repeats it; and `audit`, which checks what it built."""

import contextlib
import functools
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.base.events import Events
from buildkit.cli import output
from buildkit.cli.invocation import (
    Invocation,
    build_option,
    flag,
    how_to_replay,
    overwrite_option,
    refuse_options,
    subcommand,
    together,
    what_to_build,
)
from buildkit.rebuild.stamp import Stamp

if TYPE_CHECKING:
    from buildkit.model.record import Record
    from buildkit.model.replay import Replay
    from buildkit.project.resolve import Request
    from buildkit.rebuild.status import DryRunReport
    from buildkit.session import Session

_WATCH_JSON = "Print one line of JSON per build, as `rebuild` does."
_AGAINST = "Replay the latest recording on the new build and this one, and install only if it is right."
_against_options = together(build_option("--against", help=_AGAINST), how_to_replay)


@subcommand("buildkit rebuild _rocm_C")
@flag("--dry-run", help="Say what would be rebuilt, why, and how long it would take.")
@flag("--force", help="Compile every source again, past all caches.")
@flag("--clean", help="Start from an empty build tree. Caches and fetched sources stay.")
@flag("--no-install", help="Build and store, but leave the environment alone.")
@overwrite_option
@click.option("--name", metavar="NAME", help="Name the build, which also keeps it from gc.")
@_against_options
@what_to_build
def rebuild_command(
    invocation: Invocation,
    targets: tuple[str, ...],
    dry_run: bool,
    force: bool,
    clean: bool,
    no_install: bool,
    overwrite: bool,
    name: str | None,
    against: str | None,
    **how: Any,
) -> None:
    """Build the checkout, prove it, install it and pin it."""
    if not against:
        refuse_options(how, "needs --against BUILD")
    events = output.events_of_install()
    plain = not (dry_run or force or clean or no_install or against) and name is None
    stamp = Stamp(invocation.config, targets, invocation.flags)
    if plain and (answer := stamp.recall()):  # The last idle run's answer still holds.
        for warning in answer.warnings:
            events.warn(warning)
        events.say("", f"build {answer.build} is up to date")
        if invocation.as_json:
            output.echo(answer.json)
        return
    from buildkit.rebuild import pipeline
    from buildkit.rebuild.options import RebuildOptions

    request = invocation.request()
    options = RebuildOptions(targets, force, clean, not no_install, overwrite, name)
    if dry_run:
        from buildkit.rebuild import status
        from buildkit.session import Session

        show = output.print_report if invocation.as_json else _show_forecast
        show(status.dry_run(Session.open(request, events), options))
        return
    with _judging(request, events, against, how) as judge:
        report = pipeline.rebuild(request, options._replace(judge=judge), events, stamp=stamp)
    invocation.finish(report)


def _judging(
    request: "Request", events: Events, against: str | None, how: dict[str, Any]
) -> contextlib.AbstractContextManager["Callable[[Session, Record], Replay] | None"]:
    """Gives the judge of each new build that `--against` asks for, if any. `how` holds the replay's options."""
    if not against:
        return contextlib.nullcontext()
    from buildkit.cli import replay_view
    from buildkit.model.replay import ReplayOptions
    from buildkit.tune import replay

    show = functools.partial(replay_view.show, err=True)
    return replay.judging_against(request, events, against, ReplayOptions(**how), show)


def _show_forecast(report: "DryRunReport") -> None:
    for name, target in report.targets.items():
        if target.action != "none":
            output.say(target.action, f"{name}, because of: {some(target.reasons)}")
        if target.configure:
            text = f"({target.configure_cause}), after which fewer or more sources may compile"
            output.say("configure", text)
        if target.compile:
            output.say("compile", some(target.compile, 20))
    if report.package_files:
        output.say("install", some(report.package_files, 20))
    if report.up_to_date:
        output.echo(f"build {report.build} is up to date")
    elif report.estimate_s is None:
        output.echo("no earlier build tells how long this would take")
    else:
        output.echo(f"this would take about {units.duration(max(report.estimate_s, 1))}")


@subcommand("buildkit watch _rocm_C --exec 'python bench_gemm.py'", json_help=_WATCH_JSON)
@flag("--poll", help="Poll instead of using inotify, as is done anyway on a network disk.")
@click.option("--exec", "after", metavar="CMD", help="Run this shell command after each good install.")
@overwrite_option
@_against_options
@what_to_build
def watch_command(
    invocation: Invocation,
    targets: tuple[str, ...],
    poll: bool,
    after: str | None,
    overwrite: bool,
    against: str | None,
    **how: Any,
) -> None:
    """Rebuild now, and then on every save, until Ctrl-C."""
    if not against:
        refuse_options(how, "needs --against BUILD")
    from buildkit.rebuild.options import RebuildOptions
    from buildkit.rebuild.watch import RebuildWatcher

    show = functools.partial(output.print_result, as_json=invocation.as_json)
    request, events = invocation.request(), output.events()
    with _judging(request, events, against, how) as judge:
        options = RebuildOptions(targets, overwrite=overwrite, judge=judge)
        RebuildWatcher(request, options, after, events).run(show, poll=poll)


@subcommand("buildkit audit --quick")
@flag("--quick", help="Compile only the accelerated objects that no plain compile has confirmed.")
@flag("--strict", help="Also fail if anything is unproven.")
# What `watch` runs while it is idle.
@flag("--background", hidden=True)
@what_to_build
def audit_command(
    invocation: Invocation, targets: tuple[str, ...], quick: bool, strict: bool, background: bool
) -> None:
    """Check the pinned build's code against a clean, uncached, plain build.

    A source whose accelerated object differs is compiled plainly from then on.
    """
    # In the background, being ended for a save is no error.
    with contextlib.suppress(KeyboardInterrupt) if background else contextlib.nullcontext():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        from buildkit.audit import report
        from buildkit.session import exclusive

        events = output.events(progress=not background)
        with exclusive(invocation.as_last_rebuild(), events, patient=background) as session:
            if quick or background:
                found = report.quick(session, list(targets), again=not background)
            else:
                found = report.audit(session, list(targets))
        if strict:
            report.require_nothing_unproven(found)
        invocation.finish(found)

"""`buildkit rebuild`."""

from typing import TYPE_CHECKING

import click

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.cli import output, replay_view
from buildkit.cli.invocation import Invocation, flag, overwrite_option, subcommand, what_to_build
from buildkit.rebuild.stamp import Stamp

if TYPE_CHECKING:
    from buildkit.rebuild.status import DryRunReport


@subcommand("buildkit rebuild _rocm_C")
@flag("--dry-run", help="Say what would be rebuilt, why, and how long it would take.")
@flag("--force", help="Compile every source again, past all caches.")
@flag("--clean", help="Start from an empty build tree. Caches and fetched sources stay.")
@flag("--no-install", help="Build and store, but leave the environment alone.")
@overwrite_option
@click.option("--name", metavar="NAME", help="Name the build, which also keeps it from gc.")
@replay_view.against_options
@what_to_build
def command(
    invocation: Invocation,
    targets: tuple[str, ...],
    dry_run: bool,
    force: bool,
    clean: bool,
    no_install: bool,
    overwrite: bool,
    name: str | None,
    against: replay_view.Against,
) -> None:
    """Build the checkout, prove it, install it and pin it."""
    events = output.events_of_install()
    plain = not (dry_run or force or clean or no_install or against.build) and name is None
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
    with against.judge(request, events) as judge:
        report = pipeline.rebuild(request, options._replace(judge=judge), events, stamp=stamp)
    invocation.finish(report)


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

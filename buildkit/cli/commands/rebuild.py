"""`buildkit rebuild`."""

from typing import TYPE_CHECKING

import click

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.base.events import Events
from buildkit.cli import completion, output, replay_view
from buildkit.cli.invocation import (
    Invocation,
    assigning_options,
    json_option,
    overwrite_option,
    project_options,
)
from buildkit.rebuild.stamp import Stamp

if TYPE_CHECKING:
    from buildkit.rebuild.status import DryRunReport


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...", shell_complete=completion.targets)
@click.option("--dry-run", is_flag=True, help="Say what would be rebuilt, why, and how long it would take.")
@click.option("--force", is_flag=True, help="Compile every source again, past all caches.")
@click.option(
    "--clean", is_flag=True, help="Start from an empty build tree. Caches and fetched sources stay."
)
@click.option("--no-install", is_flag=True, help="Build and store, but leave the environment alone.")
@overwrite_option
@click.option("--name", metavar="NAME", help="Name the build, which also keeps it from gc.")
@replay_view.against_options
@assigning_options
@project_options
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    targets: tuple[str, ...],
    dry_run: bool,
    force: bool,
    clean: bool,
    no_install: bool,
    overwrite: bool,
    name: str | None,
    against: replay_view.Against,
    as_json: bool,
    **flags: object,
) -> None:
    """Build the checkout, prove it, install it and pin it.

    \b
    Example:
      buildkit rebuild _rocm_C
    """
    events = output.events_of_install()
    plain = not (dry_run or force or clean or no_install or against.build) and name is None
    stamp = Stamp(invocation.config, targets, flags)
    if plain and _answer_from(stamp, events, as_json):
        return
    from buildkit.rebuild import pipeline
    from buildkit.rebuild.options import RebuildOptions

    request, options = (
        invocation.request(**flags),
        RebuildOptions(targets, force, clean, not no_install, overwrite, name),
    )
    if dry_run:
        from buildkit.rebuild.status import dry_run as forecast
        from buildkit.session import Session

        (output.print_report if as_json else _show_forecast)(forecast(Session.open(request, events), options))
        return
    with against.judge(request, events) as judge:
        report = pipeline.rebuild(request, options._replace(judge=judge), events, stamp=stamp)
    if as_json:
        output.print_report(report)


def _answer_from(stamp: Stamp, events: Events, as_json: bool) -> bool:
    """Whether the last idle run's answer still holds, and was given."""
    if not (answer := stamp.recall()):
        return False
    for warning in answer.warnings:
        events.warn(warning)
    events.say("", f"build {answer.build} is up to date")
    if as_json:
        output.echo(answer.json)
    return True


def _show_forecast(report: "DryRunReport") -> None:
    def show(label: str, text: str) -> None:
        output.echo(output.labelled(label, text))

    for name, target in report.targets.items():
        if target.action != "none":
            show(target.action, f"{name}, because of: {some(target.reasons)}")
        if target.configure:
            show("configure", f"({target.configure_cause}), after which fewer or more sources may compile")
        if target.compile:
            show("compile", some(target.compile, 20))
    if report.package_files:
        show("install", some(report.package_files, 20))
    if report.up_to_date:
        output.echo(f"build {report.build} is up to date")
    elif report.estimate_s is None:
        output.echo("no earlier build tells how long this would take")
    else:
        output.echo(f"this would take about {units.duration(max(report.estimate_s, 1))}")

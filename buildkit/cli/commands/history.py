"""`buildkit history`."""

import time

import click

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.builds import history
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.session import Session


@click.command()
@json_option
@click.pass_obj
def command(invocation: Invocation, as_json: bool) -> None:
    """List the stored builds, newest first. * marks the pinned one.

    \b
    Example:
      buildkit history
    """
    report = history.history(Session.open(invocation.anywhere(), output.events(), need_toolchain=False))
    if as_json:
        return output.print_report(report)
    rows = [
        (
            f"{'*' if build.pinned else ' '} {build.id}",
            ", ".join(build.names),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(build.created)),
            " ".join(build.targets),
            " ".join(build.archs),
            units.duration(build.seconds),
            " ".join(f"{name}={value}" for name, value in build.values.items()) or some(build.changed, 2),
            _verdict(build),
        )
        for build in report.builds
    ]
    if not rows:
        return output.echo("no builds yet: run `buildkit rebuild`")
    return output.print_table(("  build", "name", "made", "targets", "archs", "took", "changed", ""), rows)


def _verdict(build: history.BuildSummary) -> str:
    if not build.replay or build.replay.is_right:
        return build.replay.summary if build.replay else ""
    return click.style(build.replay.summary + ("" if build.pinned else ": not installed"), fg="red")

"""`buildkit history`."""

import click

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.builds import history
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, subcommand


@subcommand("buildkit history")
def command(invocation: Invocation) -> None:
    """List the stored builds, newest first. * marks the pinned one."""
    report = history.history(invocation.session(anywhere=True))
    if invocation.as_json:
        return output.print_report(report)
    rows = [
        (
            f"{'*' if build.pinned else ' '} {build.id}",
            ", ".join(build.names),
            output.date(build.created),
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

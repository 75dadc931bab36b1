"""`buildkit export`."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.builds.exports import send
from buildkit.cli.invocation import NEW_FOLDER, Invocation, build_argument, flag, repeatable, subcommand

_FOLDER = "The folder to write in: this one."


@subcommand("buildkit export tile-64 -o /shared/builds")
@build_argument("build")
@flag("--wheel", "as_wheel", help="Write the whole distribution as a wheel, for pip or uv.")
@click.option("-o", "--output", "folder", type=NEW_FOLDER, default=".", metavar="DIR", help=_FOLDER)
@repeatable("--recording", "recordings", metavar="NAME", help="Hand on this recording too, with its data.")
@flag("--force", help="Export a build that a replay has found wrong.")
def command(
    invocation: Invocation, build: str, as_wheel: bool, folder: Path, recordings: tuple[str, ...], force: bool
) -> None:
    """Write a stored build as one file, which `use` installs with no checkout, SDK or compiler."""
    if as_wheel and recordings:
        raise click.UsageError("a wheel cannot hold a recording")
    session = invocation.session()
    record = session.store.find(build)
    report = send.export(session, record, folder, as_wheel=as_wheel, force=force, handed_on=recordings)
    invocation.finish(report, f"wrote {report.path}  {units.size(report.size)}")

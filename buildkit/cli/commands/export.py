"""`buildkit export`."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.builds.exports import send
from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.session import Session


@click.command()
@click.argument("build", shell_complete=completion.builds)
@click.option(
    "--wheel", "as_wheel", is_flag=True, help="Write the whole distribution as a wheel, for pip or uv."
)
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    metavar="DIR",
    help="The folder to write in: this one.",
)
@click.option(
    "--recording",
    "recordings",
    multiple=True,
    metavar="NAME",
    help="Hand on this recording too, with its data.",
)
@click.option("--force", is_flag=True, help="Export a build that a replay has found wrong.")
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    build: str,
    as_wheel: bool,
    folder: Path,
    recordings: tuple[str, ...],
    force: bool,
    as_json: bool,
) -> None:
    """Write a stored build as one file, which `use` installs with no checkout, SDK or compiler.

    \b
    Example:
      buildkit export tile-64 -o /shared/builds
    """
    if as_wheel and recordings:
        raise click.UsageError("a wheel cannot hold a recording")
    session = Session.open(invocation.as_last_rebuild(), output.events(), need_toolchain=False)
    report = send.export(
        session, session.store.find(build), send.ExportOptions(folder, as_wheel, force, recordings)
    )
    output.print_report(report) if as_json else output.echo(f"wrote {report.path}  {units.size(report.size)}")

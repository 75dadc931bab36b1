"""`buildkit init`."""

import click

from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.doctor.init import init


@click.command()
@click.option("--preset", metavar="NAME", help="A preset's name or file.")
@click.option("--arch", metavar="ARCHS", help="The archs to build for, such as gfx936, or native.")
@click.option("--python", metavar="PATH", help="The service's interpreter.")
@json_option
@click.pass_obj
def command(invocation: Invocation, /, as_json: bool, **flags: object) -> None:
    """Write a buildkit.toml from what is detected. Nothing is overwritten.

    \b
    Example:
      buildkit init --arch gfx936
    """
    report = init(invocation.request(**flags))
    if as_json:
        output.print_report(report)
    else:
        rest = f"fill in {' and '.join(report.missing)}, then run" if report.missing else "next, run"
        output.echo(f"wrote {report.path}: {rest} `buildkit doctor`")

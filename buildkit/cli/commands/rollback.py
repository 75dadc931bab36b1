"""`buildkit rollback`."""

import click

from buildkit.builds import switch
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option, overwrite_option
from buildkit.session import exclusive


@click.command()
@overwrite_option
@json_option
@click.pass_obj
def command(invocation: Invocation, overwrite: bool, as_json: bool) -> None:
    """Install the build that was pinned before. Repeat to go further back.

    \b
    Example:
      buildkit rollback
    """
    with exclusive(invocation.anywhere(), output.events_of_install(), need_toolchain=False) as session:
        report = switch.rollback(session, overwrite=overwrite)
    if as_json:
        output.print_report(report)

"""`buildkit restore`."""

import click

from buildkit.builds import switch
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.session import exclusive


@click.command()
@json_option
@click.pass_obj
def command(invocation: Invocation, as_json: bool) -> None:
    """Put the environment back as it was before buildkit. The builds stay stored.

    \b
    Example:
      buildkit restore
    """
    with exclusive(invocation.anywhere(), output.events_of_install(), need_toolchain=False) as session:
        report = switch.restore(session)
    if as_json:
        output.print_report(report)

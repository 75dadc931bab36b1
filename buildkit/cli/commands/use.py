"""`buildkit use`."""

import click

from buildkit.builds import switch
from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option, overwrite_option
from buildkit.session import exclusive


@click.command()
@click.argument("build", shell_complete=completion.builds)
@overwrite_option
@json_option
@click.pass_obj
def command(invocation: Invocation, build: str, overwrite: bool, as_json: bool) -> None:
    """Install a stored build, by its id or name.

    The next `rebuild` goes back to the checkout.

    \b
    Example:
      buildkit use tile-64
    """
    with exclusive(invocation.as_last_rebuild(), output.events_of_install(), need_toolchain=False) as session:
        report = switch.use(session, session.store.find(build), overwrite=overwrite)
    if as_json:
        output.print_report(report)

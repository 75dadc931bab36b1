"""`buildkit audit`."""

import click

from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option, project_options
from buildkit.workflows.audit import audit
from buildkit.workflows.session import exclusive


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...", shell_complete=completion.targets)
@project_options
@json_option
@click.pass_obj
def command(invocation: Invocation, /, targets: tuple[str, ...], as_json: bool, **flags: object) -> None:
    """Check the pinned build's code against a clean, uncached, plain build.

    \b
    Example:
      buildkit audit
    """
    with exclusive(invocation.request(**flags), output.events()) as session:
        report = audit(session, list(targets))
    if as_json:
        output.print_json(report)

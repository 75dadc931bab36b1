"""`buildkit doctor`."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.base.errors import Failure
from buildkit.base.secrets import redact
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option, project_options
from buildkit.doctor.checks import DoctorReport, examine, explain
from buildkit.model.doctor_check import Check

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command()
@click.option(
    "--explain",
    "log",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Instead, explain the known failures in a build's or a service's log.",
)
@project_options
@json_option
@click.pass_obj
def command(invocation: Invocation, /, log: Path | None, as_json: bool, **flags: object) -> None:
    """Find what will go wrong, and say how to fix it. Nothing is installed.

    \b
    Example:
      buildkit doctor
    """
    checks = []
    for found in explain(log) if log else examine(invocation.request(**flags), output.events()):
        checks.append(check := Check(found.name, found.status, redact(found.message), redact(found.fix)))
        if not as_json:
            output.echo(
                output.labelled(check.status, f"{check.name:10} {check.message}", _COLOURS[check.status])
            )
            if check.fix:
                output.echo(f"{'':20} fix: {check.fix}")
    if errors := [check for check in checks if check.status == "error"]:
        raise Failure("doctor", f"found {units.plural(len(errors), 'problem')}", errors[0].fix, checks=checks)
    if as_json:
        output.print_report(DoctorReport(checks))

"""`buildkit doctor`."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.base.errors import Failure
from buildkit.base.secrets import redact
from buildkit.cli import output
from buildkit.cli.invocation import FILE, Invocation, project_options, subcommand
from buildkit.doctor.checks import examine, explain
from buildkit.model.doctor_check import Check

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@subcommand("buildkit doctor")
@click.option(
    "--explain", "log", type=FILE, help="Instead, explain the known failures in a build's or a service's log."
)
@project_options
def command(invocation: Invocation, log: Path | None) -> None:
    """Find what will go wrong, and say how to fix it. Nothing is installed."""
    checks = []
    for found in explain(log) if log else examine(invocation.request(), output.events()):
        check = Check(found.name, found.status, redact(found.message), redact(found.fix))
        checks.append(check)
        if not invocation.as_json:
            output.say(check.status, f"{check.name:10} {check.message}", _COLOURS[check.status])
            if check.fix:
                output.echo(f"{'':20} fix: {check.fix}")
    if errors := [check for check in checks if check.status == "error"]:
        raise Failure("doctor", f"found {units.plural(len(errors), 'problem')}", errors[0].fix, checks=checks)
    invocation.finish({"checks": checks})

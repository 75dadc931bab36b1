"""`buildkit verify`: the seven gates."""

from pathlib import Path
from typing import Any

import click

from buildkit.base.errors import UsageError
from buildkit.cli import completion, gates, output
from buildkit.cli.invocation import Invocation, json_option


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...", shell_complete=completion.targets)
@click.option(
    "--pid",
    "pids",
    type=click.IntRange(1),
    metavar="PID",
    multiple=True,
    help="Gate 5: a service that must run it.",
)
@click.option("--port", type=click.IntRange(1, 65535), metavar="PORT", help="Gate 5: the service's port.")
@click.option("--idle", is_flag=True, help="Gate 5: demand that nothing runs, and that the device is free.")
@click.option(
    "--log",
    "logs",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Gate 6: the service's log, with marker lines.",
)
@gates.pinned_option
@gates.op_option
@gates.gate_options(written=True)
@json_option
@click.pass_obj
def command(invocation: Invocation, /, as_json: bool, **given: Any) -> None:
    """Prove that a request ran the code that was edited.

    Seven gates run in order, up to the first failure: source, compile, install, ops, process, dispatch and
    results. One that has nothing to judge is unproven. Nothing is changed, and no process is signalled.

    \b
    Example:
      buildkit verify --port 8000 --log serve.log --results bench.json --require 7
    """
    from buildkit.session import Session
    from buildkit.verify.gates import GatesReport, verify

    options = gates.options_from(given)
    if options.idle and options.pids:
        raise UsageError("usage", "--idle forbids the service that --pid demands", "Give one of them.")
    if options.expect and not options.logs and not options.traces:
        raise UsageError("usage", "--expect needs evidence to look in", "Add --log FILE or --trace FILE.")
    request = invocation.anywhere() if options.pinned else invocation.as_last_rebuild()
    found = verify(Session.open(request, output.events(), need_toolchain=False), options)
    report = GatesReport(found.record.id if found.record else None, found.gates)
    if not as_json:
        gates.show(found.gates)
    if failure := found.failure(**output.fields(report)):
        raise failure
    if as_json:
        output.print_report(report)
    else:
        output.echo(f"build {report.build}: {gates.summary(found.gates)}")

"""`buildkit verify`: the seven gates."""

from typing import Any

import click

from buildkit.base.errors import UsageError
from buildkit.cli import gates, output
from buildkit.cli.invocation import FILE, Invocation, flag, repeatable, subcommand, targets_argument


@subcommand("buildkit verify --port 8000 --log serve.log --results bench.json --require 7")
@targets_argument
@repeatable(
    "--pid", "pids", type=click.IntRange(1), metavar="PID", help="Gate 5: a service that must run it."
)
@click.option("--port", type=click.IntRange(1, 65535), metavar="PORT", help="Gate 5: the service's port.")
@flag("--idle", help="Gate 5: demand that nothing runs, and that the device is free.")
@repeatable("--log", "logs", type=FILE, help="Gate 6: the service's log, with marker lines.")
@gates.subject_options
@gates.evidence_options(must_exist=True)
def command(invocation: Invocation, **given: Any) -> None:
    """Prove that a request ran the code that was edited.

    Seven gates run in order, up to the first failure: source, compile, install, ops, process, dispatch and
    results. One that has nothing to judge is unproven. Nothing is changed, and no process is signalled.
    """
    from buildkit.verify.gates import GatesReport, verify

    options = gates.options_from(given)
    if options.idle and options.pids:
        raise UsageError("usage", "--idle forbids the service that --pid demands", "Give one of them.")
    if options.expect and not options.logs and not options.traces:
        raise UsageError("usage", "--expect needs evidence to look in", "Add --log FILE or --trace FILE.")
    found = verify(invocation.session(anywhere=options.pinned), options)
    report = GatesReport(found.record.id if found.record else None, found.gates)
    if not invocation.as_json:
        gates.show(found.gates)
    if failure := found.failure(**output.fields(report)):
        raise failure
    invocation.finish(report, f"build {report.build}: {gates.summary(found.gates)}")

"""`buildkit run`: a gated benchmark."""

from typing import Any

import click

from buildkit.cli import gates, output
from buildkit.cli.invocation import Invocation, json_option


@click.command()
@click.argument("workload", nargs=-1, required=True, metavar="-- WORKLOAD...")
@gates.target_option
@gates.pinned_option
@gates.op_option
@gates.gate_options(written=False)
@json_option
@click.pass_obj
def command(invocation: Invocation, /, workload: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Start the service, run a workload against it, and judge all seven gates.

    The service is `[service] command` in buildkit.toml. It is stopped afterwards, with all that it started,
    and the evidence is kept with the build.

    \b
    Example:
      buildkit run -- vllm bench serve --model /models/qwen --num-prompts 200
    """
    from buildkit.session import exclusive
    from buildkit.verify import run

    options = gates.options_from(given)
    with exclusive(invocation.as_last_rebuild(), output.events(), need_toolchain=False) as session:
        outcome = run.run(session, options, workload)
    record, folder, failure = outcome
    report = outcome.report()
    if not as_json:
        gates.show(record.gates)
    if failure:
        failure.details |= output.fields(report)
        raise failure
    if as_json:
        output.print_report(report)
    else:
        output.echo(f"build {record.build}: {gates.summary(record.gates)}; the evidence is in {folder}")

"""`buildkit run`: a gated benchmark."""

from typing import Any

import click

from buildkit.cli import gates, output
from buildkit.cli.invocation import Invocation, subcommand


@subcommand("buildkit run -- vllm bench serve --model /models/qwen --num-prompts 200")
@click.argument("workload", nargs=-1, required=True, metavar="-- WORKLOAD...")
@gates.target_option
@gates.subject_options
@gates.evidence_options(must_exist=False)
def command(invocation: Invocation, workload: tuple[str, ...], **given: Any) -> None:
    """Start the service, run a workload against it, and judge all seven gates.

    The service is `[service] command` in buildkit.toml. It is stopped afterwards, with all that it started,
    and the evidence is kept with the build.
    """
    from buildkit.session import exclusive
    from buildkit.verify import run

    options = gates.options_from(given)
    with exclusive(invocation.as_last_rebuild(), output.events(), need_toolchain=False) as session:
        outcome = run.run(session, options, workload)
    record, folder, failure = outcome
    if not invocation.as_json:
        gates.show(record.gates)
    text = f"build {record.build}: {gates.summary(record.gates)}; the evidence is in {folder}"
    invocation.finish(outcome.report(), text, failure)

"""`buildkit compare`: two builds side by side."""

from typing import TYPE_CHECKING, Any

import click

from buildkit.cli import completion, gates, output
from buildkit.cli.invocation import Invocation, json_option

if TYPE_CHECKING:
    from buildkit.verify.run import RunOutcome
    from buildkit.verify.spread import MetricChange, Sample


@click.command()
@click.argument("a", shell_complete=completion.builds)
@click.argument("b", shell_complete=completion.builds)
@click.argument("workload", nargs=-1, required=True, metavar="-- WORKLOAD...")
@click.option("--runs", type=click.IntRange(1, 1000), default=3, metavar="N", help="Runs of each build: 3.")
@gates.target_option
@gates.gate_options(written=False)
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    a: str,
    b: str,
    workload: tuple[str, ...],
    runs: int,
    as_json: bool,
    **given: Any,
) -> None:
    """Alternate two stored builds through `run`, and report the difference.

    A and B are ids or names. The runs stop at the first that fails a gate, and the pinned build is put back.

    \b
    Example:
      buildkit compare baseline 12 --runs 5 -- vllm bench serve --model /models/qwen
    """
    from buildkit.builds import unconfirmed
    from buildkit.verify.compare import compare

    options, events = gates.options_from(given), output.events()

    def show_run(outcome: "RunOutcome") -> None:
        if outcome.failure:
            gates.show(outcome.run.gates, err=True)
        else:
            events.say("gates", gates.summary(outcome.run.gates))

    found = compare(invocation.as_last_rebuild(), events, (a, b), options, workload, runs, show_run)
    if unproven := sorted(
        {gate.name for each in found.runs for gate in each.gates if gate.status == "unproven"}
    ):
        events.warn(f"these figures come from runs with unproven gates: {', '.join(unproven)}")
    for build, sources in zip((found.a, found.b), found.unconfirmed.values(), strict=True):
        if sources:
            events.warn(unconfirmed.remark(build, sources))
    if as_json:
        output.print_report(found)
        return
    rows = [
        [name, _mean(each.a), _mean(each.b), *_change(name, each)] for name, each in found.metrics.items()
    ]
    output.print_table(["", f"build {found.a}", f"build {found.b}", "change", ""], rows)
    if runs > 1:
        output.echo(f"means of {runs} runs ± their standard deviation; changes ± their 95% interval")


def _mean(sample: "Sample") -> str:
    return f"{sample.mean:.2f}" + ("" if sample.deviation is None else f" ± {sample.deviation:.2f}")


def _change(name: str, difference: "MetricChange") -> list[str]:
    if difference.change is None:
        return ["", ""]
    if difference.margin is None:
        return [f"{difference.change:+.1f}%", "one run cannot tell it from noise"]
    better = (difference.change > 0) == name.endswith("throughput")
    verdict = click.style("better", fg="green") if better else click.style("worse", fg="red")
    return [
        f"{difference.change:+.1f}% ± {difference.margin:.1f}",
        "within the noise" if difference.within_noise else verdict,
    ]

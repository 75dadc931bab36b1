"""`buildkit compare`: two builds side by side."""

from typing import TYPE_CHECKING, Any

import click

from buildkit.cli import completion, gates, output, replay_view
from buildkit.cli.invocation import Invocation, json_option

if TYPE_CHECKING:
    from buildkit.model.replay import ReplayOptions
    from buildkit.verify.run import RunOutcome
    from buildkit.verify.spread import MetricChange, Sample


@click.command()
@click.argument("a", shell_complete=completion.builds)
@click.argument("b", shell_complete=completion.builds)
@click.argument("workload", nargs=-1, metavar="[-- COMMAND...]")
@replay_view.replay_options
@click.option(
    "--runs",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Runs of each build: 3 with a service, and else 5 to 20, as fit in half a minute.",
)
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
    replaying: "ReplayOptions",
    runs: int | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Say whether build B is right and faster, against build A. Both are ids or names.

    With --calls, recorded calls are replayed on both, and nothing is installed. With a COMMAND, the builds are
    installed in turn and it is run on each: through `run` if there is a [service], and else by itself.
    The pinned build is then put back. Under a service, --op names an op that gate 4 must find.

    \b
    Examples:
      buildkit compare before 12 --calls decode
      buildkit compare before 12 -- python bench_gemm.py
    """
    if bool(workload) == bool(replaying.calls):
        raise click.UsageError("give either --calls NAME or a command after --")
    if workload:
        _under_a_command(invocation, (a, b), workload, runs, as_json, given | {"ops": replaying.ops})
        return
    from buildkit.session import Session
    from buildkit.tune import calls, replay, subject

    session = Session.open(invocation.as_last_rebuild(), output.events(), need_toolchain=False)
    first, second = session.store.find(a), session.store.find(b)
    calls.require(session, first, replaying.calls)
    with replay.replayer(session.project, replaying) as replayer:
        found = replayer.replay(session, first, subject.of_build(session, second))
    if not as_json:
        replay_view.show(found)
    if failure := replay.failure(found, replaying):
        failure.details |= output.fields(found)
        raise failure
    if as_json:
        output.print_report(found)


def _under_a_command(
    invocation: Invocation,
    words: tuple[str, str],
    workload: tuple[str, ...],
    runs: int | None,
    as_json: bool,
    given: dict[str, Any],
) -> None:
    from buildkit.builds import unconfirmed
    from buildkit.verify.compare import compare

    options, events = gates.options_from(given), output.events()

    def show_run(outcome: "RunOutcome") -> None:
        if outcome.failure:
            gates.show(outcome.run.gates, err=True)
        else:
            events.say("gates", gates.summary(outcome.run.gates))

    found = compare(invocation.as_last_rebuild(), events, words, options, workload, runs, show_run)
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
    if len(found.runs) > 2:
        output.echo(
            f"means of {len(found.runs) // 2} runs ± their standard deviation; changes ± their 95% interval"
        )


def _mean(sample: "Sample") -> str:
    form = ".2f" if abs(sample.mean) >= 1 or not sample.mean else ".3g"
    return f"{sample.mean:{form}}" + ("" if sample.deviation is None else f" ± {sample.deviation:{form}}")


def _change(name: str, difference: "MetricChange") -> list[str]:
    if difference.change is None:
        return ["", ""]
    if difference.margin is None:
        return [f"{difference.change:+.1f}%", "one run cannot tell it from noise"]
    from buildkit.verify.figures import is_more_better

    more = is_more_better(name)
    if difference.within_noise:
        seen = (
            f": these runs would show a change of {difference.detectable:.1f}%"
            if difference.detectable
            else ""
        )
        verdict = f"within the noise{seen}"
    elif more is None:
        verdict = "higher" if difference.change > 0 else "lower"
    else:
        verdict = (
            click.style("better", fg="green")
            if more == (difference.change > 0)
            else click.style("worse", fg="red")
        )
    return [f"{difference.change:+.1f}% ± {difference.margin:.1f}", verdict]

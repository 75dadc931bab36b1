"""`buildkit compare`: two builds side by side."""

from typing import TYPE_CHECKING, Any

import click

from buildkit.base.errors import suggest
from buildkit.cli import completion, gates, output, replay_view
from buildkit.cli.invocation import Invocation, json_option, refuse_options

if TYPE_CHECKING:
    from buildkit.measure.noise import MetricChange, Sample
    from buildkit.model.replay import ReplayOptions
    from buildkit.verify.run import RunOutcome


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
@click.option(
    "--metric", "metrics", multiple=True, metavar="NAME:min|max", help="Which way a number is better."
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
    metrics: tuple[str, ...],
    as_json: bool,
    **given: Any,
) -> None:
    """Say whether build B is right and faster, against build A. Both are ids or names.

    With --calls, recorded calls are replayed on both. With a COMMAND, it is run on each in turn, and nothing
    is installed either. Only if there is a [service] are they installed in turn, and go through `run`; the
    pinned build is then put back, and --op names an op that gate 4 must find.

    \b
    Examples:
      buildkit compare before 12 --calls decode
      buildkit compare before 12 -- python bench_gemm.py
    """
    if bool(workload) == bool(replaying.calls):
        raise click.UsageError("give either --calls NAME or a command after --")
    if workload:
        refuse_options(set(replay_view.NAMES) - {"ops"}, "is for a replay, not for a command")
        _under_a_command(invocation, (a, b), workload, runs, metrics, as_json, given | {"ops": replaying.ops})
        return
    refuse_options(["runs", "metrics", *given], "is for a command, not for a replay")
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
    metrics: tuple[str, ...],
    as_json: bool,
    given: dict[str, Any],
) -> None:
    from buildkit.builds import history
    from buildkit.measure.figures import Metric, is_more_better
    from buildkit.session import Session
    from buildkit.verify.compare import compare, has_service

    options, events = gates.options_from(given), output.events()
    if not has_service(Session.open(invocation.as_last_rebuild(), events, need_toolchain=False), options):
        refuse_options(["ops", "kernels"], "is for the gates, and there is no [service] to judge")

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
            events.warn(history.unconfirmed_remark(build, sources))
    ways = dict(map(Metric.parse, metrics))
    for name in ways.keys() - found.metrics.keys():
        events.warn(f"the command gives no number named {name}. {suggest(name, found.metrics)}")
    if as_json:
        output.print_report(found)
        return
    rows = [
        [name, _mean(each.a), _mean(each.b), *_change(each, ways.get(name, is_more_better(name)))]
        for name, each in found.metrics.items()
    ]
    output.print_table(["", f"build {found.a}", f"build {found.b}", "change", ""], rows)
    if len(found.runs) > 2:
        output.echo(
            f"means of {len(found.runs) // 2} runs ± their standard deviation; changes ± their 95% interval"
        )


def _mean(sample: "Sample") -> str:
    form = ".2f" if abs(sample.mean) >= 1 or not sample.mean else ".3g"
    return f"{sample.mean:{form}}" + ("" if sample.deviation is None else f" ± {sample.deviation:{form}}")


def _change(difference: "MetricChange", more: bool | None) -> list[str]:
    if difference.change is None:
        return ["", ""]
    if difference.margin is None:
        return [f"{difference.change:+.1f}%", "one run cannot tell it from noise"]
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

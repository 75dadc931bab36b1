"""`buildkit compare`: two builds side by side."""

from typing import TYPE_CHECKING, Any

import click

from buildkit.base.errors import suggest
from buildkit.cli import gates, output, replay_view
from buildkit.cli.invocation import Invocation, build_argument, refuse_options, repeatable, subcommand

if TYPE_CHECKING:
    from buildkit.measure.noise import MetricChange, Sample
    from buildkit.model.replay import ReplayOptions
    from buildkit.verify.run import RunOutcome

_RUNS = "Runs of each build: 3 with a service, and else 5 to 20, as fit in half a minute."


@subcommand("buildkit compare before 12 --calls decode", "buildkit compare before 12 -- python bench_gemm.py")
@build_argument("a")
@build_argument("b")
@click.argument("workload", nargs=-1, metavar="[-- COMMAND...]")
@replay_view.replay_options
@click.option("--runs", type=click.IntRange(1, 1000), metavar="N", help=_RUNS)
@repeatable("--metric", "metrics", metavar="NAME:min|max", help="Which way a number is better.")
@gates.target_option
@gates.evidence_options(must_exist=False)
def command(
    invocation: Invocation,
    a: str,
    b: str,
    workload: tuple[str, ...],
    replaying: "ReplayOptions",
    runs: int | None,
    metrics: tuple[str, ...],
    **given: Any,
) -> None:
    """Say whether build B is right and faster, against build A. Both are ids or names.

    With --calls, recorded calls are replayed on both. With a COMMAND, it is run on each in turn, and nothing
    is installed either. Only if there is a [service] are they installed in turn, and go through `run`; the
    pinned build is then put back, and --op names an op that gate 4 must find.
    """
    if bool(workload) == bool(replaying.calls):
        raise click.UsageError("give either --calls NAME or a command after --")
    if not workload:
        refuse_options(["runs", "metrics", *given], "is for a command, not for a replay")
        _replay(invocation, a, b, replaying)
        return
    refuse_options(set(replay_view.NAMES) - {"ops"}, "is for a replay, not for a command")
    from buildkit.builds import history
    from buildkit.measure.figures import Metric, is_more_better
    from buildkit.session import Session
    from buildkit.verify.compare import compare, has_service

    options = gates.options_from(given | {"ops": replaying.ops})
    request, events = invocation.as_last_rebuild(), output.events()
    if not has_service(Session.open(request, events, need_toolchain=False), options):
        refuse_options(["ops", "kernels"], "is for the gates, and there is no [service] to judge")

    def show_run(outcome: "RunOutcome") -> None:
        if outcome.failure:
            gates.show(outcome.run.gates, err=True)
        else:
            events.say("gates", gates.summary(outcome.run.gates))

    found = compare(request, events, (a, b), options, workload, runs, show_run)
    if unproven := {gate.name for each in found.runs for gate in each.gates if gate.status == "unproven"}:
        events.warn(f"these figures come from runs with unproven gates: {', '.join(sorted(unproven))}")
    for build, sources in zip((found.a, found.b), found.unconfirmed.values(), strict=True):
        if sources:
            events.warn(history.unconfirmed_remark(build, sources))
    ways = dict(map(Metric.parse, metrics))
    for name in ways.keys() - found.metrics.keys():
        events.warn(f"the command gives no number named {name}. {suggest(name, found.metrics)}")
    if invocation.as_json:
        output.print_report(found)
        return
    rows = [
        [name, _mean(each.a), _mean(each.b), *_change(each, ways.get(name, is_more_better(name)))]
        for name, each in found.metrics.items()
    ]
    output.print_table(["", f"build {found.a}", f"build {found.b}", "change", ""], rows)
    if len(found.runs) > 2:
        count = len(found.runs) // 2
        output.echo(f"means of {count} runs ± their standard deviation; changes ± their 95% interval")


def _replay(invocation: Invocation, a: str, b: str, replaying: "ReplayOptions") -> None:
    from buildkit.tune import calls, replay, subject

    session = invocation.session()
    first, second = session.store.find(a), session.store.find(b)
    calls.require(session, first, replaying.calls)
    with replay.replayer(session.project, replaying) as replayer:
        found = replayer.replay(session, first, subject.of_build(session, second))
    if not invocation.as_json:
        replay_view.show(found)
    invocation.finish(found, failure=replay.failure(found, replaying))


def _mean(sample: "Sample") -> str:
    form = ".2f" if abs(sample.mean) >= 1 or not sample.mean else ".3g"
    return f"{sample.mean:{form}}" + ("" if sample.deviation is None else f" ± {sample.deviation:{form}}")


def _change(difference: "MetricChange", more: bool | None) -> list[str]:
    if difference.change is None:
        return ["", ""]
    if difference.margin is None:
        return [f"{difference.change:+.1f}%", "one run cannot tell it from noise"]
    if difference.within_noise:
        verdict = "within the noise"
        if difference.detectable:
            verdict += f": these runs would show a change of {difference.detectable:.1f}%"
    elif more is None:
        verdict = "higher" if difference.change > 0 else "lower"
    elif more == (difference.change > 0):
        verdict = click.style("better", fg="green")
    else:
        verdict = click.style("worse", fg="red")
    return [f"{difference.change:+.1f}% ± {difference.margin:.1f}", verdict]

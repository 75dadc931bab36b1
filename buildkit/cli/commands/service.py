"""`buildkit verify`, `run` and `compare`: the seven gates, a gated benchmark, and two builds side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from buildkit.base.errors import UsageError, suggest
from buildkit.builds import history
from buildkit.cli import completion, output, replay_view
from buildkit.cli.invocation import (
    FILE,
    Decorator,
    Invocation,
    build_argument,
    flag,
    refuse_options,
    repeatable,
    subcommand,
    targets_argument,
    together,
)
from buildkit.measure.figures import Metric, is_more_better
from buildkit.measure.noise import MetricChange, Sample
from buildkit.model.gate import Gate
from buildkit.model.replay import ReplayOptions
from buildkit.session import Session, exclusive
from buildkit.verify import run
from buildkit.verify.compare import compare, has_service
from buildkit.verify.gates import GateOptions, GatesReport, verify
from buildkit.verify.launches import KEYS
from buildkit.verify.run import RunOutcome

_TARGET = "Judge only this target of the build."
_target_option = repeatable(
    "--target", "targets", metavar="TARGET", shell_complete=completion.targets, help=_TARGET
)
_subject_options = together(
    flag("--pinned", help="Judge the pinned build as it was stored, whatever the checkout holds."),
    repeatable("--op", "ops", metavar="NAME", help="Gate 4: an op that must have a kernel."),
)
_RUNS = "Runs of each build: 3 with a service, and else 5 to 20, as fit in half a minute."


def _evidence_options(*, must_exist: bool) -> Decorator:
    trace = click.Path(exists=must_exist, path_type=Path)
    results = click.Path(exists=must_exist, dir_okay=False, path_type=Path)
    kernel = "Gate 6: a kernel that the trace must show. By default, one that the build changed."
    require = "Fail if gates 1 to N are unproven."
    return together(
        repeatable(
            "--trace", "traces", type=trace, help="Gate 6: a torch profiler trace, or a folder of them."
        ),
        repeatable("--kernel", "kernels", metavar="NAME", help=kernel),
        repeatable("--expect", metavar="KEY=VALUE", help="Gate 6: such as shape='(1, 4096)'."),
        repeatable("--results", type=results, help="Gate 7: what `vllm bench serve --save-result` wrote."),
        click.option("--require", type=click.IntRange(0, 7), default=0, metavar="N", help=require),
    )


def _gate_options(given: dict[str, Any]) -> GateOptions:
    expect = {}
    for pair in given["expect"]:
        key, _, value = pair.partition("=")
        if not key.isidentifier() or not value:
            hint = "Write it as --expect shape='(1, 4096)'."
            raise UsageError("usage", f"--expect {pair} is no KEY=VALUE", hint)
        if given["traces"] and not given.get("logs", True) and key not in KEYS:
            raise UsageError("usage", f"a trace has no field '{key}'", suggest(key, KEYS))
        expect[key] = value
    if given["kernels"] and not given["traces"]:
        raise UsageError("usage", "--kernel needs a trace to look in", "Add --trace FILE.")
    return GateOptions(**{**given, "expect": expect})


def _show_gates(gates: Sequence[Gate], *, err: bool = False) -> None:
    for gate in gates:
        status = click.style(f"{gate.status:<8}", fg=output.GATE_COLOURS[gate.status], bold=True)
        head = f"{gate.number} {gate.name:<8}  {status}  "
        lines = "\n".join(gate.evidence)
        output.echo(head + lines.replace("\n", "\n" + " " * len(click.unstyle(head))), err=err)


def _summary(gates: Sequence[Gate]) -> str:
    unproven = [str(gate.number) for gate in gates if gate.status == "unproven"]
    if not unproven:
        return "all seven gates pass"
    return f"no gate fails; {'gates' if len(unproven) > 1 else 'gate'} {', '.join(unproven)} unproven"


@subcommand("buildkit verify --port 8000 --log serve.log --results bench.json --require 7")
@targets_argument
@repeatable(
    "--pid", "pids", type=click.IntRange(1), metavar="PID", help="Gate 5: a service that must run it."
)
@click.option("--port", type=click.IntRange(1, 65535), metavar="PORT", help="Gate 5: the service's port.")
@flag("--idle", help="Gate 5: demand that nothing runs, and that the device is free.")
@repeatable("--log", "logs", type=FILE, help="Gate 6: the service's log, with marker lines.")
@_subject_options
@_evidence_options(must_exist=True)
def verify_command(invocation: Invocation, **given: Any) -> None:
    """Prove that a request ran the code that was edited.

    Seven gates run in order, up to the first failure: source, compile, install, ops, process, dispatch and
    results. One that has nothing to judge is unproven. Nothing is changed, and no process is signalled.
    """
    options = _gate_options(given)
    if options.idle and options.pids:
        raise UsageError("usage", "--idle forbids the service that --pid demands", "Give one of them.")
    if options.expect and not options.logs and not options.traces:
        raise UsageError("usage", "--expect needs evidence to look in", "Add --log FILE or --trace FILE.")
    found = verify(invocation.session(anywhere=options.pinned), options)
    report = GatesReport(found.record.id if found.record else None, found.gates)
    if not invocation.as_json:
        _show_gates(found.gates)
    invocation.finish(report, f"build {report.build}: {_summary(found.gates)}", found.failure())


@subcommand("buildkit run -- vllm bench serve --model /models/qwen --num-prompts 200")
@click.argument("workload", nargs=-1, required=True, metavar="-- WORKLOAD...")
@_target_option
@_subject_options
@_evidence_options(must_exist=False)
def run_command(invocation: Invocation, workload: tuple[str, ...], **given: Any) -> None:
    """Start the service, run a workload against it, and judge all seven gates.

    The service is `[service] command` in buildkit.toml. It is stopped afterwards, with all that it started,
    and the evidence is kept with the build.
    """
    options = _gate_options(given)
    with exclusive(invocation.as_last_rebuild(), output.events(), need_toolchain=False) as session:
        outcome = run.run(session, options, workload)
    record, folder, failure = outcome
    if not invocation.as_json:
        _show_gates(record.gates)
    text = f"build {record.build}: {_summary(record.gates)}; the evidence is in {folder}"
    invocation.finish(outcome.report(), text, failure)


@subcommand("buildkit compare before 12 --calls decode", "buildkit compare before 12 -- python bench_gemm.py")
@build_argument("a")
@build_argument("b")
@click.argument("workload", nargs=-1, metavar="[-- COMMAND...]")
@replay_view.replay_options
@click.option("--runs", type=click.IntRange(1, 1000), metavar="N", help=_RUNS)
@repeatable("--metric", "metrics", metavar="NAME:min|max", help="Which way a number is better.")
@_target_option
@_evidence_options(must_exist=False)
def compare_command(
    invocation: Invocation,
    a: str,
    b: str,
    workload: tuple[str, ...],
    replaying: ReplayOptions,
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
    options = _gate_options(given | {"ops": replaying.ops})
    request, events = invocation.as_last_rebuild(), output.events()
    if not has_service(Session.open(request, events, need_toolchain=False), options):
        refuse_options(["ops", "kernels"], "is for the gates, and there is no [service] to judge")

    def show_run(outcome: RunOutcome) -> None:
        if outcome.failure:
            _show_gates(outcome.run.gates, err=True)
        else:
            events.say("gates", _summary(outcome.run.gates))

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


def _replay(invocation: Invocation, a: str, b: str, replaying: ReplayOptions) -> None:
    from buildkit.tune import replay, subject, verdict

    session = invocation.session()
    first, second = session.store.find(a), session.store.find(b)
    with replay.replayer(session.project, replaying) as replayer:
        found = replayer.replay(session, first, subject.of_build(session, second))
    if not invocation.as_json:
        replay_view.show(found)
    invocation.finish(found, failure=verdict.failure(found, replaying))


def _mean(sample: Sample) -> str:
    form = ".2f" if abs(sample.mean) >= 1 or not sample.mean else ".3g"
    return f"{sample.mean:{form}}" + ("" if sample.deviation is None else f" ± {sample.deviation:{form}}")


def _change(difference: MetricChange, more: bool | None) -> list[str]:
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

"""`buildkit sweep`."""

from pathlib import Path

import click

from buildkit.base.errors import Failure
from buildkit.cli import completion, output, replay_view, sweep_page
from buildkit.cli.invocation import (
    Invocation,
    html_option,
    project_options,
    refuse_options,
    repeatable,
    subcommand,
)
from buildkit.measure.noise import MetricChange
from buildkit.model.replay import ReplayOptions
from buildkit.session import Session
from buildkit.tune.points import with_values
from buildkit.tune.sweep import SweepOptions, SweepReport, sweep
from buildkit.verify.compare import compare, has_service
from buildkit.verify.gates import GateOptions


@subcommand("buildkit sweep --set TILE=32,64,128 --set UNROLL=2,4 --calls decode")
@click.argument("benchmark", nargs=-1, metavar="[-- COMMAND...]")
@repeatable("--set", "set", metavar="NAME=A,B", help="Values for a constant of C++ or Python.")
@repeatable("-D", "--define", metavar="VAR=X,Y", help="Values for a CMake cache variable.")
@repeatable("--target", "targets", shell_complete=completion.targets, help="What to build.")
@replay_view.replay_options
@click.option(
    "--metric", metavar="NAME[:min|max]", help="The command's number to rank by. Else its first time or rate."
)
@click.option("--runs", type=click.IntRange(2, 1000), metavar="N", help="Runs of the command for each build.")
@html_option("buildkit-sweep.html", "Also write one page, with a plot: buildkit-sweep.html.")
@project_options
def command(
    invocation: Invocation,
    benchmark: tuple[str, ...],
    targets: tuple[str, ...],
    replaying: ReplayOptions,
    metric: str | None,
    runs: int | None,
    html: Path | None,
) -> None:
    """Try every combination of the values, and rank them against the unchanged checkout.

    Each is checked on a recording, by default the latest, and timed on that or under a COMMAND.
    The points are drafts, and only the winner is built, unless the command needs the service.
    After Ctrl-C, the same command goes on where it stopped.
    """
    if benchmark:
        refuse_options(["cache"], "is for timing a replay, not a command")
    else:
        refuse_options(["metric", "runs"], "is for a command, not for a replay")
    refuse_options(["max_slowdown"], "does not apply to a sweep, which ranks all that is right")
    request, events = invocation.request(), output.events()
    unchanged = with_values(request, {})

    def changes(a: int, b: int) -> dict[str, MetricChange]:
        return compare(unchanged, events, (str(a), str(b)), GateOptions(), benchmark, runs).metrics

    is_served = has_service(Session.open(unchanged, events), GateOptions())
    options = SweepOptions(targets, replaying, benchmark, metric, is_served, changes, runs)
    report = sweep(request, events, options)
    if not invocation.as_json:
        _show(report)
    if html:
        sweep_page.write(html, report)
        output.echo(f"wrote {html.absolute()}", err=True)
    if not report.points[0].is_good:
        hint = "Build one of them with `buildkit rebuild --set NAME=VALUE`, and see why."
        message = "no combination could be built, was right and was timed"
        raise Failure("sweep", message, hint, **output.fields(report))
    invocation.finish(output.fields(report) | ({"html": html.absolute()} if html else {}))


def _show(report: SweepReport) -> None:
    rows = []
    for point in report.points:
        result, change = str(point.result), point.in_words + " (noise)" * point.within_noise
        if not point.is_good:
            result, change = click.style(result.upper(), fg="red"), point.detail.partition("\n")[0]
        rows.append([*point.values.values(), point.made, result, change])
    header = [*report.points[0].values, "build", "result", f"{report.metric} against {report.baseline}"]
    output.print_table(header, rows)
    if len(report.shapes) > 1:
        rows = []
        for shape in report.shapes:
            change = shape.in_words + " (noise)" * shape.within_noise
            rows.append([shape.op.rpartition(":")[2], *shape.values.values(), change, shape.arguments])
        output.echo("")
        output.print_table(["best for", *report.points[0].values, "time", "arguments"], rows)
    if not report.checked:
        output.echo("results were not checked: there is no recording")
    output.echo("\n".join(sweep_page.conclusion(report)))

"""`buildkit sweep`."""

from pathlib import Path

import click

from buildkit.base.errors import Failure
from buildkit.cli import completion, output, replay_view, sweep_page
from buildkit.cli.invocation import Invocation, json_option, project_options, refuse_options
from buildkit.measure.noise import MetricChange
from buildkit.model.replay import ReplayOptions
from buildkit.session import Session
from buildkit.tune.sweep import SweepOptions, SweepReport, sweep, without_values
from buildkit.verify.compare import compare, has_service
from buildkit.verify.gates import GateOptions


@click.command()
@click.argument("benchmark", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--set", "set", multiple=True, metavar="NAME=A,B", help="Values for a #define or a constexpr.")
@click.option("-D", "--define", multiple=True, metavar="VAR=X,Y", help="Values for a CMake cache variable.")
@click.option("--target", "targets", multiple=True, shell_complete=completion.targets, help="What to build.")
@replay_view.replay_options
@click.option(
    "--metric", metavar="NAME[:min|max]", help="The command's number to rank by. Else its first time or rate."
)
@click.option("--runs", type=click.IntRange(2, 1000), metavar="N", help="Runs of the command for each build.")
@click.option(
    "--html",
    is_flag=False,
    flag_value="buildkit-sweep.html",
    metavar="[FILE]",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write one page, with a plot: buildkit-sweep.html.",
)
@project_options
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    benchmark: tuple[str, ...],
    targets: tuple[str, ...],
    replaying: ReplayOptions,
    metric: str | None,
    runs: int | None,
    html: Path | None,
    as_json: bool,
    **flags: object,
) -> None:
    """Build every combination of the values, and rank them against the unchanged checkout.

    Each is checked on a recording, by default the latest, and timed on that or under a COMMAND.
    After Ctrl-C, the same command goes on where it stopped.

    \b
    Example:
      buildkit sweep --set TILE=32,64,128 --set UNROLL=2,4 --calls decode
    """
    if benchmark:
        refuse_options(["cache"], "is for timing a replay, not a command")
    else:
        refuse_options(["metric", "runs"], "is for a command, not for a replay")
    refuse_options(["max_slowdown"], "does not apply to a sweep, which ranks all that is right")
    request, events = invocation.request(**flags), output.events()
    unchanged = without_values(request)

    def changes(a: int, b: int) -> dict[str, MetricChange]:
        return compare(unchanged, events, (str(a), str(b)), GateOptions(), benchmark, runs).metrics

    is_served = has_service(Session.open(unchanged, events), GateOptions())
    report = sweep(
        request, events, SweepOptions(targets, replaying, benchmark, metric, is_served, changes, runs)
    )
    if not as_json:
        _show(report)
    if html:
        sweep_page.write(html, report)
        output.echo(f"wrote {html.absolute()}", err=True)
    if not report.points[0].is_good:
        hint = "Build one of them with `buildkit rebuild --set NAME=VALUE`, and see why."
        raise Failure(
            "sweep", "no combination could be built, was right and was timed", hint, **output.fields(report)
        )
    if as_json:
        output.print_report(report, **({"html": html.absolute()} if html else {}))


def _show(report: SweepReport) -> None:
    rows = [
        [
            *point.values.values(),
            str(point.build or ""),
            point.result if point.is_good else click.style(point.result.upper(), fg="red"),
            point.in_words + " (noise)" * point.within_noise
            if point.is_good
            else point.detail.partition("\n")[0],
        ]
        for point in report.points
    ]
    output.print_table(
        [*report.points[0].values, "build", "result", f"{report.metric} against {report.baseline}"], rows
    )
    if not report.checked:
        output.echo("results were not checked: there is no recording")
    for line in sweep_page.conclusion(report):
        output.echo(line)

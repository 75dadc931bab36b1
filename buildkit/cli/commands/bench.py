"""`buildkit bench configure`."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option, project_options
from buildkit.doctor.configure_benchmark import Timing, bench_configure
from buildkit.session import Session

_BAR_WIDTH = 24


@click.group()
def command() -> None:
    """Measure what this machine's disks cost.

    \b
    Example:
      buildkit bench configure
    """


@command.command()
@click.option(
    "--dir",
    "folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, writable=True, resolve_path=True, path_type=Path),
    help="Another place to try. May be repeated.",
)
@click.option(
    "--runs", type=click.IntRange(1), default=3, show_default=True, help="Timed configures in each place."
)
@project_options
@json_option
@click.pass_obj
def configure(
    invocation: Invocation, /, folders: tuple[Path, ...], runs: int, as_json: bool, **flags: object
) -> None:
    """Time a fresh CMake configure on the checkout's disk and in the work dir.

    \b
    Example:
      buildkit bench configure --dir /scratch --runs 5
    """
    report = bench_configure(Session.open(invocation.request(**flags), output.events()), list(folders), runs)
    if as_json:
        output.print_report(report)
        return
    places = [*report.locations, report.mixed]
    slowest, work = max(place.median_s for place in places), report.locations[1].median_s
    header = ("place", "disk", "create/stat/read/delete ms", "median", "spread", "ratio", "")
    output.print_table(header, [_row(place, slowest, work) for place in places])
    output.echo(
        f"\nThe first overlay, of {units.plural(report.files, 'file')}, takes {units.duration(report.overlay_s)}."
    )
    for line in report.advice:
        output.echo(line)


def _row(place: Timing, slowest: float, work: float) -> list[str]:
    return [
        place.label,
        place.filesystem or "",
        " / ".join(f"{value:.2f}" for value in place.latency_ms.values()),
        f"{place.median_s:.2f} s",
        f"{place.min_s:.2f} to {place.max_s:.2f} s",
        f"{place.median_s / work:.1f}×",
        "█" * max(round(_BAR_WIDTH * place.median_s / slowest), 1),
    ]

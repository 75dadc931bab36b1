"""`buildkit bench configure`."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, described, project_options, repeatable, subcommand
from buildkit.doctor.configure_benchmark import Timing, bench_configure
from buildkit.session import Session

_BAR_WIDTH = 24
_WRITABLE = click.Path(exists=True, file_okay=False, writable=True, resolve_path=True, path_type=Path)
_HELP = "Measure what this machine's disks cost."
command = click.Group(**described(_HELP, ["buildkit bench configure"]))


@command.add_command
@subcommand("buildkit bench configure --dir /scratch --runs 5")
@repeatable("--dir", "folders", type=_WRITABLE, help="Another place to try. May be repeated.")
@click.option(
    "--runs", type=click.IntRange(1), default=3, show_default=True, help="Timed configures in each place."
)
@project_options
def configure(invocation: Invocation, folders: tuple[Path, ...], runs: int) -> None:
    """Time a fresh CMake configure on the checkout's disk and in the work dir."""
    report = bench_configure(Session.open(invocation.request(), output.events()), list(folders), runs)
    if invocation.as_json:
        return output.print_report(report)
    places = [*report.locations, report.mixed]
    slowest, work = max(place.median_s for place in places), report.locations[1].median_s
    header = ("place", "disk", "create/stat/read/delete ms", "median", "spread", "ratio", "")
    output.print_table(header, [_row(place, slowest, work) for place in places])
    overlay = f"of {units.plural(report.files, 'file')}, takes {units.duration(report.overlay_s)}"
    return output.echo("\n".join(["", f"The first overlay, {overlay}.", *report.advice]))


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

"""`buildkit init`, `doctor` and `bench configure`: setting a machine up."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.base.errors import Failure
from buildkit.base.secrets import redact
from buildkit.cli import output
from buildkit.cli.invocation import (
    FILE,
    Invocation,
    described,
    machine_options,
    project_options,
    repeatable,
    subcommand,
)
from buildkit.doctor.checks import examine, explain
from buildkit.doctor.configure_benchmark import Timing, bench_configure
from buildkit.doctor.init import init
from buildkit.model.gate import Check
from buildkit.session import Session

_BAR_WIDTH = 24
_WRITABLE = click.Path(exists=True, file_okay=False, writable=True, resolve_path=True, path_type=Path)
_BENCH = "Measure what this machine's disks cost."
bench_command = click.Group(**described(_BENCH, ["buildkit bench configure"]))


@subcommand("buildkit init --arch gfx936")
@machine_options
def init_command(invocation: Invocation) -> None:
    """Write a buildkit.toml from what is detected. Nothing is overwritten."""
    report = init(invocation.request())
    rest = f"fill in {' and '.join(report.missing)}, then run" if report.missing else "next, run"
    invocation.finish(report, f"wrote {report.path}: {rest} `buildkit doctor`")


@subcommand("buildkit doctor")
@click.option(
    "--explain", "log", type=FILE, help="Instead, explain the known failures in a build's or a service's log."
)
@project_options
def doctor_command(invocation: Invocation, log: Path | None) -> None:
    """Find what will go wrong, and say how to fix it. Nothing is installed."""
    checks = []
    for found in explain(log) if log else examine(invocation.request(), output.events()):
        check = Check(found.name, found.status, redact(found.message), redact(found.fix))
        checks.append(check)
        if not invocation.as_json:
            output.say(check.status, f"{check.name:10} {check.message}")
            if check.fix:
                output.echo(f"{'':20} fix: {check.fix}")
    if errors := [check for check in checks if check.status == "error"]:
        raise Failure("doctor", f"found {units.plural(len(errors), 'problem')}", errors[0].fix, checks=checks)
    invocation.finish({"checks": checks})


@bench_command.add_command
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

"""`buildkit ops`: the operator checklist."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from buildkit.base.errors import Failure, UsageError, some
from buildkit.base.units import plural
from buildkit.cli import ops_view, output
from buildkit.cli.invocation import (
    FILE,
    NEW_FOLDER,
    Function,
    Invocation,
    described,
    html_option,
    python_option,
    repeatable,
    subcommand,
    timeout_option,
    together,
)
from buildkit.cli.ops_view import View
from buildkit.measure.catalogue import Catalogue
from buildkit.ops import checklist, compile_all
from buildkit.ops.accept import accept
from buildkit.ops.bench import DeviceOptions
from buildkit.ops.repro import write

_LONGEST_CONTEXT = 1 << 24
_CONTEXT = "Tokens in the cache: 32768. One alone is also run at a quarter and a sixteenth."
_GATE = click.Choice(["G1", "G2", "G3", "G4"], case_sensitive=False)

_html_option = html_option("buildkit-ops.html", "Also write the report as one page: buildkit-ops.html.")
_catalogue_option = repeatable(
    "--catalogue", "catalogues", type=FILE, envvar="BUILDKIT_CATALOGUE", help="More operators."
)
_DTYPE, _PERCENT = click.Choice(["float16", "bfloat16", "float32"]), click.IntRange(0, 100)
_with_device_options = together(
    python_option,
    click.option("--device", default="", help="As torch names it: cuda:1, mlu, cpu. Detected."),
    repeatable("--import", "imports", metavar="MODULE", help="A module or .so to load first."),
    _catalogue_option,
    click.option("--dtype", type=_DTYPE, help="float16; float32 on a CPU."),
    repeatable("--size", "sizes", metavar="NAME=N", help="Such as hidden=8192."),
    click.option(
        "--ranks", type=click.IntRange(1, 64), help="Processes in a collective. Two, given two devices."
    ),
    click.option("--backend", default="", help="The collectives' backend, if not the device's own."),
    click.option("--fast", type=_PERCENT, default=20, help="Percent of the peak that is fast: 20."),
    timeout_option,
    _html_option,
)


def _device_options(function: Function) -> Function:
    """Adds the device's options and --html, and passes on `DeviceOptions` and a `View`, not the `Invocation`."""

    @functools.wraps(function)
    def gathered(invocation: Invocation, /, html: Path | None, **given: Any) -> None:
        given |= {"request": invocation.request(), "python": invocation.flags["python"]}
        given |= {"sizes": dict(map(_size, given["sizes"])), "fast": given["fast"] / 100}
        options = DeviceOptions._make(map(given.pop, DeviceOptions._fields))
        function(options, View(invocation, html), **given)

    return _with_device_options(gathered)


def _size(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\w+)=([1-9][0-9]{0,8})", text.replace(" ", ""))
    if not match:
        hint = "Write --size hidden=8192."
        raise UsageError("usage", f"--size {text}: not a name and a positive number", hint)
    return match[1], int(match[2])


_HELP = "Find out which operators compile, run, and run fast."
command = click.Group(**described(_HELP, ["buildkit ops coverage --html coverage.html"]))


@command.add_command
@subcommand("buildkit ops compile _C _moe_C", name="compile")
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@click.option("-j", "--jobs", type=click.IntRange(1), help="Compilers to run at once.")
@_catalogue_option
@_html_option
def compile_(
    invocation: Invocation, targets: Sequence[str], catalogues: Sequence[Path], html: Path | None
) -> None:
    """Build all that can be built, install nothing, and rank the causes of what cannot."""
    report = compile_all.compile_all(invocation.request(), targets, Catalogue(catalogues), output.events())
    failed = [target.name for target in report.targets if not target.built]
    hint = "Start with cause 1. `buildkit ops repro OP` writes what a vendor needs."
    failure = Failure("compile", f"{some(failed)} did not build", hint) if failed else None
    view = View(invocation, html)
    ops_view.compiled(view, report)
    view.finish("Operators that compile", report, failure)


@command.add_command
@subcommand("buildkit ops coverage --json > before.json", "buildkit ops coverage --against before.json")
@click.argument("names", metavar="[OP]...", nargs=-1)
@click.option("--against", type=FILE, metavar="OLD.json", help="Show what changed; fail on a regression.")
@_device_options
def coverage(options: DeviceOptions, view: View, names: Sequence[str], against: Path | None) -> None:
    """Run each operator, check it against a reference, and colour it.

    OP is a name, a pattern such as '_C::*', a category, or `core`.
    """
    report, changes = checklist.measure_coverage(options, names, against, output.events())
    ops_view.coverage(view, report)
    if changes is not None:
        ops_view.changes(view, changes, str(against))
    broken = [change.name for change in changes or [] if change.kind == "broke"]
    message = f"{plural(len(broken), 'regression')} since {against}: {some(broken)}"
    hint = "`buildkit ops repro OP` writes a script for one."
    failure = Failure("regression", message, hint) if broken else None
    view.finish("Operator coverage", output.fields(report) | {"changes": changes}, failure)


@command.add_command
@subcommand("buildkit ops repro _C::rms_norm -o for-vendor")
@click.argument("name", metavar="OP")
@click.option("-o", "--output", "folder", type=NEW_FOLDER, help="The folder to write.")
@_device_options
def repro(options: DeviceOptions, view: View, name: str, folder: Path | None) -> None:
    """Write a standalone script for an operator, or its failing compile for the vendor."""
    found = write(options, name, folder, output.events())
    ops_view.repro(view, found)
    report = {key: getattr(found, key) for key in ("name", "kind", "reason", "files")}
    view.finish(f"Reproducing {found.name}", report)


@command.add_command
@subcommand("buildkit ops kv --context 32768 --size batch=16")
@repeatable("--context", "contexts", type=click.IntRange(1, _LONGEST_CONTEXT), help=_CONTEXT)
@click.option("--trace", type=FILE, help="Take the share from a service's profiler trace instead.")
@_device_options
def kv(options: DeviceOptions, view: View, contexts: Sequence[int], trace: Path | None) -> None:
    """Measure the share of a decode step that goes to the paged KV cache."""
    if trace and contexts:
        hint = "Give --context or --trace, not both."
        raise UsageError("usage", "a trace has its own context lengths", hint)
    if trace:
        traced = checklist.kv_from_trace(options, trace)
        ops_view.kv_traced(view, traced)
        view.finish("KV cache in a trace", traced)
    else:
        measured = checklist.measure_kv(options, contexts or [32768], output.events())
        ops_view.kv_measured(view, measured)
        view.finish("KV cache in a decode step", measured)


@command.add_command
@subcommand("buildkit ops accept plan.toml --html acceptance.html", name="accept")
@click.argument("plan", metavar="PLAN.toml", type=FILE)
@repeatable("--gate", "gates", type=_GATE, help="Run only these gates.")
@_device_options
def accept_(options: DeviceOptions, view: View, plan: Path, gates: Sequence[str]) -> None:
    """Check a machine against an acceptance plan, stopping at the first gate that fails."""
    report = accept(options, plan, gates, output.events())
    ops_view.acceptance(view, report)
    failure = None
    if failed := next((gate for gate in report.gates if gate.status == "fail"), None):
        message = f"{failed.gate} ({failed.name}) failed: {failed.failures[0]}"
        failure = Failure("gate", message, f"Once that is put right, try it alone with --gate {failed.gate}.")
    view.finish(f"Acceptance: {plan.name}", report, failure)

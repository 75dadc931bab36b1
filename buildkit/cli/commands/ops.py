"""`buildkit ops`: the operator checklist."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from buildkit.base.errors import Failure, UsageError, some
from buildkit.base.units import plural
from buildkit.cli import output
from buildkit.cli.invocation import json_option

if TYPE_CHECKING:
    from buildkit.cli.ops_view import Block
    from buildkit.ops.checklist import DeviceOptions

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_LONGEST_CONTEXT = 1 << 24

_html_option = click.option(
    "--html",
    is_flag=False,
    flag_value="buildkit-ops.html",
    metavar="[FILE]",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the report as one page: buildkit-ops.html.",
)
_catalogue_option = click.option(
    "--catalogue",
    "catalogues",
    type=_FILE,
    multiple=True,
    envvar="BUILDKIT_CATALOGUE",
    help="More operators.",
)
_DEVICE_OPTIONS = [
    click.option("--python", metavar="PATH", help="The service's interpreter."),
    click.option("--device", default="", help="As torch names it: cuda:1, mlu, cpu. Detected."),
    click.option(
        "--import", "imports", metavar="MODULE", multiple=True, help="A module or .so to load first."
    ),
    _catalogue_option,
    click.option(
        "--dtype", type=click.Choice(["float16", "bfloat16", "float32"]), help="float16; float32 on a CPU."
    ),
    click.option("--size", "sizes", metavar="NAME=N", multiple=True, help="Such as hidden=8192."),
    click.option(
        "--ranks", type=click.IntRange(1, 64), help="Processes in a collective. Two, given two devices."
    ),
    click.option("--backend", default="", help="The collectives' backend, if not the device's own."),
    click.option(
        "--fast", type=click.IntRange(0, 100), default=20, help="Percent of the peak that is fast: 20."
    ),
    click.option(
        "--timeout", type=click.IntRange(1, 86400), default=60, help="Seconds that make a hang: 60."
    ),
]


def _device_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say where and how to run operators, and passes them on as `options`."""

    @functools.wraps(function)
    def with_options(**given: Any) -> None:
        from buildkit.ops.bench import BenchSettings
        from buildkit.ops.checklist import DeviceOptions

        take = given.pop
        settings = BenchSettings(
            take("dtype") or "",
            dict(map(_size, take("sizes"))),
            take("ranks") or 0,
            take("backend"),
            take("fast") / 100,
        )
        config = click.get_current_context().obj.config
        where = [take(name) for name in ("python", "device", "imports", "catalogues", "timeout")]
        function(options=DeviceOptions._make([config, *where, settings]), **given)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_DEVICE_OPTIONS), with_options)


def _size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(\w+)=([1-9][0-9]{0,8})", text.replace(" ", ""))):
        raise UsageError(
            "usage", f"--size {text}: not a name and a positive number", "Write --size hidden=8192."
        )
    return match[1], int(match[2])


def _finish(
    title: str,
    blocks: Sequence["Block"],
    report: object,
    as_json: bool,
    html: Path | None,
    failure: Failure | None = None,
    **more: object,
) -> None:
    from buildkit.cli import ops_view

    if not as_json:
        ops_view.print_blocks(blocks)
    if html:
        ops_view.write_page(html, title, blocks)
        output.echo(output.labelled("wrote", str(html)), err=True)
    if failure:
        failure.details = output.fields(report) | more
        raise failure
    if as_json:
        output.print_report(report, **more)


@click.group()
def command() -> None:
    """Find out which operators compile, run, and run fast.

    \b
    Example:
      buildkit ops coverage --html coverage.html
    """


@command.command("compile")
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@click.option("-j", "--jobs", type=click.IntRange(1), help="Compilers to run at once.")
@_catalogue_option
@_html_option
@json_option
def compile_(
    targets: Sequence[str], jobs: int | None, catalogues: Sequence[Path], html: Path | None, as_json: bool
) -> None:
    """Build all that can be built, install nothing, and rank the causes of what cannot.

    \b
    Example:
      buildkit ops compile _C _moe_C
    """
    from buildkit.cli import ops_view
    from buildkit.measure.catalogue import Catalogue
    from buildkit.ops import compile_all
    from buildkit.project.resolve import Request

    request = Request(click.get_current_context().obj.config, {"jobs": jobs})
    report = compile_all.compile_all(request, targets, Catalogue(catalogues), output.events())
    failed = [target.name for target in report.targets if not target.built]
    hint = "Start with cause 1. `buildkit ops repro OP` writes what a vendor needs."
    failure = Failure("compile", f"{some(failed)} did not build", hint) if failed else None
    _finish("Operators that compile", ops_view.compiled(report), report, as_json, html, failure)


@command.command()
@click.argument("names", metavar="[OP]...", nargs=-1)
@click.option("--against", type=_FILE, metavar="OLD.json", help="Show what changed; fail on a regression.")
@_device_options
@_html_option
@json_option
def coverage(
    names: Sequence[str], against: Path | None, options: "DeviceOptions", html: Path | None, as_json: bool
) -> None:
    """Run each operator, check it against a reference, and colour it.

    OP is a name, a pattern such as '_C::*', a category, or `core`.

    \b
    Example:
      buildkit ops coverage --json > before.json
      buildkit ops coverage --against before.json
    """
    from buildkit.cli import ops_view
    from buildkit.ops import checklist

    report, changes = checklist.measure_coverage(options, names, against, output.events())
    blocks = ops_view.coverage(report) + ([] if changes is None else ops_view.changes(changes, str(against)))
    broken = [change.name for change in changes or [] if change.kind == "broke"]
    message = f"{plural(len(broken), 'regression')} since {against}: {some(broken)}"
    failure = (
        Failure("regression", message, "`buildkit ops repro OP` writes a script for one.") if broken else None
    )
    _finish("Operator coverage", blocks, report, as_json, html, failure, changes=changes)


@command.command()
@click.argument("name", metavar="OP")
@click.option(
    "-o", "--output", "folder", type=click.Path(file_okay=False, path_type=Path), help="The folder to write."
)
@_device_options
@_html_option
@json_option
def repro(name: str, folder: Path | None, options: "DeviceOptions", html: Path | None, as_json: bool) -> None:
    """Write a standalone script for an operator, or its failing compile for the vendor.

    \b
    Example:
      buildkit ops repro _C::rms_norm -o for-vendor
    """
    from buildkit.cli import ops_view
    from buildkit.ops import reproduce

    found = reproduce.write(options, name, folder, output.events())
    fields = {key: getattr(found, key) for key in ("name", "kind", "reason", "files")}
    _finish(f"Reproducing {found.name}", ops_view.repro(found), fields, as_json, html)


@command.command()
@click.option(
    "--context",
    "contexts",
    type=click.IntRange(1, _LONGEST_CONTEXT),
    multiple=True,
    help="Tokens in the cache: 32768. One alone is also run at a quarter and a sixteenth.",
)
@click.option("--trace", type=_FILE, help="Take the share from a service's profiler trace instead.")
@_device_options
@_html_option
@json_option
def kv(
    contexts: Sequence[int], trace: Path | None, options: "DeviceOptions", html: Path | None, as_json: bool
) -> None:
    """Measure the share of a decode step that goes to the paged KV cache.

    \b
    Example:
      buildkit ops kv --context 32768 --size batch=16
    """
    from buildkit.cli import ops_view
    from buildkit.ops import checklist

    if trace and contexts:
        raise UsageError(
            "usage", "a trace has its own context lengths", "Give --context or --trace, not both."
        )
    if trace:
        traced = checklist.kv_from_trace(options, trace)
        _finish("KV cache in a trace", ops_view.kv_traced(traced), traced, as_json, html)
    else:
        measured = checklist.measure_kv(options, contexts or [32768], output.events())
        _finish("KV cache in a decode step", ops_view.kv_measured(measured), measured, as_json, html)


@command.command()
@click.argument("plan", metavar="PLAN.toml", type=_FILE)
@click.option(
    "--gate",
    "gates",
    type=click.Choice(["G1", "G2", "G3", "G4"], case_sensitive=False),
    multiple=True,
    help="Run only these gates.",
)
@_device_options
@_html_option
@json_option
def accept(
    plan: Path, gates: Sequence[str], options: "DeviceOptions", html: Path | None, as_json: bool
) -> None:
    """Check a machine against an acceptance plan, stopping at the first gate that fails.

    \b
    Example:
      buildkit ops accept plan.toml --html acceptance.html
    """
    from buildkit.cli import ops_view
    from buildkit.ops import accept

    report = accept.accept(options, plan, gates, output.events())
    blocks = ops_view.acceptance(report)
    failure = None
    if failed := next((gate for gate in report.gates if gate.status == "fail"), None):
        message = f"{failed.gate} ({failed.name}) failed: {failed.failures[0]}"
        failure = Failure("gate", message, f"Once that is put right, try it alone with --gate {failed.gate}.")
    _finish(f"Acceptance: {plan.name}", blocks, report, as_json, html, failure)

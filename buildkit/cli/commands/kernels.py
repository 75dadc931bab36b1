"""`buildkit kernels`: what a build's binaries hold."""

from collections.abc import Sequence

import click

from buildkit.base.units import plural
from buildkit.binary import kernels
from buildkit.binary.names import signature
from buildkit.builds import kernels as stored
from buildkit.builds.kernels import instructions_of
from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.model.kernel import Kernel
from buildkit.session import Session

_COLUMNS = {
    "code": "code",
    "registers": "regs",
    "scalar_registers": "sregs",
    "spills": "spills",
    "scalar_spills": "sspills",
    "scratch": "scratch",
    "lds": "LDS",
}


@click.command()
@click.argument("build", required=False, shell_complete=completion.builds)
@click.option(
    "--diff",
    "other",
    metavar="BUILD",
    shell_complete=completion.builds,
    help="Show only what changed since this build.",
)
@click.option("--match", default="", metavar="TEXT", help="Only kernels with this in their name.")
@click.option("--asm", is_flag=True, help="Show their instructions, or with --diff how those changed.")
@json_option
@click.pass_obj
def command(
    invocation: Invocation, build: str | None, other: str | None, match: str, asm: bool, as_json: bool
) -> None:
    """List a build's kernels, with their registers, spills, scratch and LDS.

    BUILD is an id or a name, by default the pinned build.

    \b
    Example:
      buildkit kernels --diff baseline --match LLGemm1
    """
    session = Session.open(invocation.as_last_rebuild(), output.events(), need_toolchain=False)
    record, before = stored.choose(session, build), session.store.find(other) if other else None
    found = stored.listing(session, record, before)
    shown = [row for row in found.rows if match in row.name]
    listings = instructions_of(session, record, before, shown) if asm else []
    if as_json:
        more = {"asm": listings} if asm else {}
        output.print_report(stored.report(record, before, found.total, shown), **more)
        return
    for listing in listings:
        output.echo(click.style(f"{signature(listing.name)}  {listing.arch}", bold=True))
        output.print_diff(listing.text) if before else output.echo(listing.text)
    rows = []
    for target, name, change in shown:
        note = f"  ({kernels.figures(change)})" if before and None in change else ""
        rows.append([target, change.kernel.arch, *_cells(change), signature(name) + note])
    if rows:
        output.print_table(["target", "arch", *_COLUMNS.values(), "kernel"], rows)
    summary = f"build {record.id} has {plural(found.total, 'kernel')}"
    if before:
        summary += f"; {len(found.rows)} changed since build {before.id}"
    output.echo(summary + (f"; {len(rows)} shown" if match else ""))


def _cells(versions: Sequence[Kernel | None]) -> list[str]:
    """A figure that moved shows both values."""
    columns = ([getattr(kernel, key) for kernel in versions if kernel] for key in _COLUMNS)
    return [
        " → ".join(dict.fromkeys("-" if value is None else str(value)[:8] for value in values))
        for values in columns
    ]

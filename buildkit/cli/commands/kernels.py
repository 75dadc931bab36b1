"""`buildkit kernels`: what a build's binaries hold."""

from collections.abc import Sequence

import click

from buildkit.base.errors import UsageError
from buildkit.base.units import plural
from buildkit.binary import kernels
from buildkit.binary.names import signature
from buildkit.builds import kernels as stored
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, build_argument, build_option, flag, subcommand
from buildkit.model.kernel import Kernel

_COLUMNS = {
    "code": "code",
    "registers": "regs",
    "scalar_registers": "sregs",
    "spills": "spills",
    "scalar_spills": "sspills",
    "scratch": "scratch",
    "lds": "LDS",
}


@subcommand("buildkit kernels --diff baseline --match LLGemm1")
@build_argument("build", required=False)
@build_option("--diff", "other", help="Show only what changed since this build.")
@click.option("--match", default="", metavar="TEXT", help="Only kernels with this in their name.")
@flag("--asm", help="Show their instructions, or with --diff how those changed.")
def command(invocation: Invocation, build: str | None, other: str | None, match: str, asm: bool) -> None:
    """List a build's kernels, with their registers, spills, scratch and LDS.

    BUILD is an id or a name, by default the pinned build.
    """
    session = invocation.session()
    record = session.store.find(build) if build else session.pinned()
    if not record:
        hint = "Name one from `buildkit history`, or rebuild."
        raise UsageError("unknown-build", "no build is pinned", hint)
    before = session.store.find(other) if other else None
    total, found = stored.listing(session, record, before)
    shown = [row for row in found if match in row.name]
    listings = stored.instructions_of(session, record, before, shown) if asm else []
    if invocation.as_json:
        more = {"asm": listings} if asm else {}
        output.print_report(stored.report(record, before, total, shown), **more)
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
    summary = f"build {record.id} has {plural(total, 'kernel')}"
    if before:
        summary += f"; {len(found)} changed since build {before.id}"
    output.echo(summary + (f"; {len(rows)} shown" if match else ""))


def _cells(versions: Sequence[Kernel | None]) -> list[str]:
    """A kernel's figures, with both values of one that moved."""
    columns = ([getattr(kernel, key) for kernel in versions if kernel] for key in _COLUMNS)
    return [
        " → ".join(dict.fromkeys("-" if value is None else str(value)[:8] for value in values))
        for values in columns
    ]

"""Shows kernels' figures and instructions, for `kernels` and `try --kernel`."""

from collections.abc import Iterable, Sequence

import click

from buildkit.binary.names import signature
from buildkit.cli import output
from buildkit.model.kernel import ChangedKernel, Figures, Listing

_COLUMNS = {
    "code": "code",
    "registers": "regs",
    "scalar_registers": "sregs",
    "spills": "spills",
    "scalar_spills": "sspills",
    "scratch": "scratch",
    "lds": "LDS",
    "occupancy": "occupancy",
}


def show_listings(listings: Iterable[Listing], *, are_diffs: bool) -> None:
    for listing in listings:
        output.echo(click.style(f"{signature(listing.name)}  {listing.arch}", bold=True))
        if are_diffs:
            output.print_diff(listing.text or "its instructions are the same")
        else:
            output.echo(listing.text)


def show_table(kernels: Iterable[ChangedKernel], *, notes_new: bool) -> None:
    rows = []
    for each in kernels:
        note = "  (removed)" if not each.after else "  (new)" if notes_new and not each.before else ""
        rows.append([each.target, each.arch, *_cells([each.before, each.after]), signature(each.name) + note])
    if rows:
        output.print_table(["target", "arch", *_COLUMNS.values(), "kernel"], rows)


def _cells(versions: Sequence[Figures | None]) -> list[str]:
    """A kernel's figures, with both values of one that moved."""
    columns = ([getattr(figures, key) for figures in versions if figures] for key in _COLUMNS)
    return [
        " → ".join(dict.fromkeys("-" if value is None else str(value)[:8] for value in values))
        for values in columns
    ]

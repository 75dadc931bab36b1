"""A checklist report as a list of blocks, which the terminal and the HTML page both show."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from buildkit.cli import output, page, roofline
from buildkit.ops.colours import Peaks, Row


class Tinted(NamedTuple):
    """`colour` is green, yellow, red or grey."""

    text: str
    colour: str


# A list is shown in full on the page, and as its length in the terminal.
Cell = str | Tinted | list[Tinted]


class Heading(NamedTuple):
    text: str


class Line(NamedTuple):
    label: str
    text: str
    colour: str = "grey"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Listing(NamedTuple):
    text: str


class Roofline(NamedTuple):
    rows: Sequence[Row]
    peaks: Peaks


class PageOnly(NamedTuple):
    blocks: Sequence["Block"]


Block = Heading | Line | Table | Listing | Roofline | PageOnly


def print_blocks(blocks: Sequence[Block]) -> None:
    for block in blocks:
        if isinstance(block, Heading):
            output.echo("")
        elif isinstance(block, Line):
            output.echo(output.labelled(block.label, block.text, _ansi(block.colour)))
        elif isinstance(block, Table):
            output.print_table(block.header, [[_styled(cell) for cell in row] for row in block.rows])
        elif isinstance(block, Listing):
            output.echo(block.text)


def _ansi(colour: str) -> str | None:
    return None if colour == "grey" else colour


def _styled(cell: Cell) -> str:
    if isinstance(cell, list):
        return _styled(Tinted(str(len(cell)), cell[0].colour)) if cell else "-"
    return click.style(cell.text, fg=_ansi(cell.colour)) if isinstance(cell, Tinted) else cell


def write_page(path: Path, title: str, blocks: Sequence[Block]) -> None:
    page.write(path, title, *map(_markup, blocks))


def _markup(block: Block) -> str:
    if isinstance(block, Heading):
        return page.tag("h2", block.text)
    if isinstance(block, Line):
        return page.tag("p", page.badge(block.label, block.colour) if block.label else "", " ", block.text)
    if isinstance(block, Table):
        return page.table(block.header, [[_cell(cell) for cell in row] for row in block.rows])
    if isinstance(block, Listing):
        return page.tag("pre", block.text)
    if isinstance(block, PageOnly):
        return page.join(map(_markup, block.blocks))
    return roofline.plot(block.rows, block.peaks)


def _cell(cell: Cell) -> str:
    if isinstance(cell, list):
        return page.tag("div", *(page.badge(*item) for item in cell), class_="badges") if cell else ""
    if isinstance(cell, Tinted):
        return page.badge(*cell)
    return page.tag("span", cell, class_="nowrap") if len(cell) < 16 else cell

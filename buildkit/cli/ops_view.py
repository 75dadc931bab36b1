"""The reports of `ops`, each as a list of blocks, which the terminal and the HTML page both show."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import click
import msgspec

from buildkit.base.errors import some
from buildkit.base.units import plural, size
from buildkit.cli import output, page, roofline
from buildkit.cli.invocation import Invocation
from buildkit.measure.catalogue import CATEGORIES
from buildkit.ops.accept import Acceptance
from buildkit.ops.causes import Cause, CompileReport, Scope
from buildkit.ops.colours import COLOURS, Peaks, Row
from buildkit.ops.coverage import NOTABLE, ColourChange, Coverage
from buildkit.ops.kv import Measured, Traced
from buildkit.ops.observations import Machine
from buildkit.ops.repro import Repro

_STATUS_COLOURS = {"compiled": "green", "not built": "grey", "no code": "grey"}
_CHANGE_COLOURS = {"broke": "red", "fixed": "green", "faster": "green", "slower": "yellow"}
_GATE_COLOURS = {"pass": "green", "fail": "red", "not run": "grey"}


class Tinted(NamedTuple):
    """A text in green, yellow, red or grey."""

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


def show(invocation: Invocation, html: Path | None, title: str, blocks: Sequence[Block]) -> None:
    """Prints the blocks, unless JSON was asked for, and writes them to `html` as a page with this title."""
    for block in () if invocation.as_json else blocks:
        if isinstance(block, Heading):
            output.echo("")
        elif isinstance(block, Line):
            output.say(block.label, block.text, _ansi(block.colour))
        elif isinstance(block, Table):
            output.print_table(block.header, [[_styled(cell) for cell in row] for row in block.rows])
        elif isinstance(block, Listing):
            output.echo(block.text)
    if html:
        page.write(html, title, *map(_markup, blocks))
        output.say("wrote", str(html), err=True)


def _ansi(colour: str) -> str | None:
    return None if colour == "grey" else colour


def _styled(cell: Cell) -> str:
    if isinstance(cell, list):
        return _styled(Tinted(str(len(cell)), cell[0].colour)) if cell else "-"
    return click.style(cell.text, fg=_ansi(cell.colour)) if isinstance(cell, Tinted) else cell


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
    return page.nowrap(cell) if len(cell) < 16 else cell


def compiled(report: CompileReport) -> list[Block]:
    # A project that registers nothing with torch is shown by its files.
    items = report.ops or report.files
    shown = {"compiled", "own error", "shared header", *(item.status for item in items)}
    statuses = [status for status in ("compiled", *get_args(Scope), "no code") if status in shown]
    matrix: list[list[Cell]] = []
    for category in CATEGORIES:
        own = [item for item in items if item.category == category]
        names = [(item.status, Tinted(item.name, _STATUS_COLOURS.get(item.status, "red"))) for item in own]
        cells = [[tinted for status, tinted in names if status == column] for column in statuses]
        kinds = dict.fromkeys(report.causes[rank - 1].kind for item in own for rank in item.causes)
        matrix.append([category, *cells, ", ".join(kinds)])
    blocks: list[Block] = []
    for target in report.targets:
        files = [file.status == "compiled" for file in report.files if file.target == target.name]
        text = f"{target.name}: {sum(files)} of {plural(len(files), 'file')} compiled"
        blocks.append(Line("built", text, "green") if target.built else Line("failed", text, "red"))
    header = ["operators" if report.ops else "files", *statuses, "kinds of error"]
    blocks += [Heading("Matrix"), Table(header, matrix)]
    for rank, cause in enumerate(report.causes, 1):
        blocks += _cause(rank, cause)
    return blocks


def _cause(rank: int, cause: Cause) -> list[Block]:
    reach = f"blocks {plural(len(cause.blocks), 'operator')}"
    reach += f" in {plural(len(cause.files), 'file')}" if cause.files else ""
    scope = "" if cause.scope == cause.kind else f" ({cause.scope})"
    further = f" (and {plural(cause.further_errors, 'later error')})" if cause.further_errors else ""
    details = {
        "at": some(cause.places, 3),
        "via": " → ".join(cause.included_via),
        "files": some(cause.files),
        "blocks": some(cause.blocks, 8),
    }
    return [
        Heading(f"Cause {rank}"),
        Line(f"cause {rank}", f"{reach}: {cause.kind}{scope}", "red"),
        Line("  message", cause.message + further),
        *(Line(f"  {label}", text) for label, text in details.items() if text),
    ]


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def _setting(machine: Machine | None, dtype: str, peaks: Peaks) -> list[Block]:
    assert machine
    cards = f"{len(machine.cards)} × {some(dict.fromkeys(card.name for card in machine.cards))}"
    measured = [
        *([f"memory {size(peaks.bandwidth)}/s"] if peaks.bandwidth else []),
        *([f"arithmetic {peaks.arithmetic / 1e12:.3g} TFLOP/s"] if peaks.arithmetic else []),
        *([f"link {size(peaks.link)}/s"] if peaks.link else []),
    ]
    return [
        Line("device", f"{machine.device}: {cards}, torch {machine.torch}, {dtype}"),
        Line("peaks", ", ".join(measured) or "none could be measured"),
    ]


def _operator(row: Row) -> list[Cell]:
    launches = "-" if row.launches is None else f"{row.launches}{'' if row.fused else ' unfused'}"
    scratch = size(row.scratch_bytes) if row.scratch_bytes and row.bound else "-"
    strided = row.strided.status if row.strided else "-"
    if row.strided and row.strided.seconds and row.seconds:
        strided = f"{row.strided.seconds / row.seconds:.1f}× time"
    elif row.strided and row.colour != "red" and row.status != "layout":
        strided = "unsupported"
    scratch += " ∝ n²" if row.quadratic else ""
    colour = Tinted(row.colour, row.colour)
    return [row.name, colour, _time(row.seconds), launches, scratch, strided, row.reason]


def coverage(report: Coverage) -> list[Block]:
    matrix: list[list[Cell]] = []
    for category in CATEGORIES:
        if rows := [row for row in report.ops if row.category == category]:
            matrix.append([category, *([Tinted(r.name, c) for r in rows if r.colour == c] for c in COLOURS)])
    blocks = _setting(report.machine, report.dtype, report.peaks)
    blocks += [Heading("Matrix"), Table(["category", *COLOURS], matrix), Roofline(report.ops, report.peaks)]
    header = ["operator", "colour", "time", "launches", "intermediates", "strided", "reason"]
    blocks += [Heading("Operators"), Table(header, [_operator(row) for row in report.ops])]
    if report.not_run:
        blocks.append(Heading("Not run"))
    for reason in dict.fromkeys(skipped.reason for skipped in report.not_run):
        names = [skipped.name for skipped in report.not_run if skipped.reason == reason]
        blocks.append(Line("not run", f"{some(names, 3)}: {reason}"))
    return blocks


def changes(found: Sequence[ColourChange], old_file: str) -> list[Block]:
    blocks: list[Block] = [Heading(f"Against {old_file}")]
    for change in found:
        text = f"{change.name}: {change.before} → {change.after}; {change.reason}"
        blocks.append(Line(change.kind, text, _CHANGE_COLOURS.get(change.kind, "grey")))
    same = f"no colour changed since {old_file}, and no time of the same work by a factor of {NOTABLE}"
    return blocks if found else [*blocks, Line("same", same, "green")]


def repro(found: Repro) -> list[Block]:
    colour = found.coverage.ops[0].colour if found.coverage else "red"
    details = coverage(found.coverage) if found.coverage else []
    details += [Heading("To reproduce"), Listing(found.text)]
    wrote = [Line("wrote", str(file)) for file in found.files]
    return [Line(colour, f"{found.name}: {found.reason}", colour), *wrote, PageOnly(details)]


def kv_measured(report: Measured) -> list[Block]:
    header = ["context", "KV share", "read", "write", "rest", "KV data", "bandwidth", "of peak", "read by"]
    rows: list[list[Cell]] = [
        [
            str(step.context),
            f"{step.kv_share:.1%}",
            *(_time(part.seconds) for part in (step.read, step.write, step.rest)),
            size(step.kv_bytes),
            f"{size(step.bandwidth)}/s",
            Tinted("unproven" if step.peak_share is None else f"{step.peak_share:.0%}", step.read.colour),
            step.read.name,
        ]
        for step in report.lengths
    ]
    last = report.lengths[-1]
    shape = ("batch", "hidden", "intermediate", "heads", "kv_heads", "head_size", "block_size")
    points = [msgspec.structs.replace(step.read, name=f"read at {step.context}") for step in report.lengths]
    fallbacks = [part for part in (last.read, last.write, last.rest) if part.status == "fallback"]
    return [
        *_setting(report.machine, report.dtype, report.peaks),
        Line("layer", ", ".join(f"{name} {report.sizes[name]}" for name in shape)),
        Heading("One layer's decode step"),
        Table(header, rows),
        Line("write", f"by {last.write.name}"),
        *(Line("warning", f"{part.name}: {part.reason}", "yellow") for part in fallbacks),
        Roofline([*points, last.rest], report.peaks),
    ]


def kv_traced(report: Traced) -> list[Block]:
    rows = [
        [access, _time(time), f"{time / report.seconds:.1%}", name[:120]]
        for access, times in (("read", report.reads), ("write", report.writes))
        for name, time in times.items()
    ]
    steps = plural(report.decode_steps, "decode step") if report.decode_steps else "the whole trace"
    whole = "the device's busy time" if report.timed == "kernels" else "the time"
    blocks = [Line("KV share", f"{report.kv_share:.1%} of {whole} in {steps} ({_time(report.seconds)})")]
    if not report.decode_steps:
        text = "the trace does not mark its steps, so prefill is counted too"
        blocks.append(Line("warning", text, "yellow"))
    if not report.writes:
        blocks.append(Line("warning", "no write was recognised: see `[patterns] kv_write`", "yellow"))
    header = ["access", "time", "share", report.timed[:-1]]
    return [*blocks, Heading("KV cache accesses"), Table(header, rows)]


def acceptance(report: Acceptance) -> list[Block]:
    blocks: list[Block] = []
    for gate in report.gates:
        blocks.append(Line(gate.status, f"{gate.gate} {gate.name}", _GATE_COLOURS[gate.status]))
        marked = [f"  {'✗' if text in gate.failures else '✓'} {text}" for text in gate.evidence]
        blocks += [Listing("\n".join(marked))] if marked else []
    if report.accepted:
        blocks.append(Line("accepted", "all four gates passed", "green"))
    details = compiled(report.compile) if report.compile else []
    if report.coverage:
        details += [Heading("Core operators"), *coverage(report.coverage)]
    return [*blocks, PageOnly(details)]

"""The reports of `ops`, which the terminal and the HTML page both show."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import click
import msgspec

from buildkit.base.errors import Failure, some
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


class Tinted(NamedTuple):
    """A text in green, yellow, red or grey."""

    text: str
    colour: str


# A list is shown in full on the page, and as its length in the terminal.
Cell = str | Tinted | list[Tinted]


class View:
    """Prints a report part by part, unless JSON was asked for, and collects the same parts for the page `html`."""

    def __init__(self, invocation: Invocation, html: Path | None) -> None:
        self._invocation, self._html = invocation, html
        self._body: list[str] = []
        self.is_printing = not invocation.as_json

    def heading(self, text: str) -> None:
        self._body.append(page.tag("h2", text))
        if self.is_printing:
            output.echo("")

    def line(self, label: str, text: str, colour: str = "grey") -> None:
        self._body.append(page.tag("p", page.badge(label, colour), " ", text))
        if self.is_printing:
            output.say(label, text, _ansi(colour))

    def table(self, header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
        self._body.append(page.table(header, [[_cell(cell) for cell in row] for row in rows]))
        if self.is_printing:
            output.print_table(header, [[_styled(cell) for cell in row] for row in rows])

    def listing(self, text: str) -> None:
        self._body.append(page.tag("pre", text))
        if self.is_printing:
            output.echo(text)

    def roofline(self, rows: Sequence[Row], peaks: Peaks) -> None:
        if self._html:
            self._body.append(roofline.plot(rows, peaks))

    def finish(self, title: str, report: object, failure: Failure | None = None) -> None:
        """Writes the page under this title, if one was asked for, and finishes the command."""
        if self._html:
            page.write(self._html, title, *self._body)
            output.say("wrote", str(self._html), err=True)
        self._invocation.finish(report, failure=failure)


def _ansi(colour: str) -> str | None:
    return None if colour == "grey" else colour


def _styled(cell: Cell) -> str:
    if isinstance(cell, list):
        return _styled(Tinted(str(len(cell)), cell[0].colour)) if cell else "-"
    return click.style(cell.text, fg=_ansi(cell.colour)) if isinstance(cell, Tinted) else cell


def _cell(cell: Cell) -> str:
    if isinstance(cell, list):
        return page.tag("div", *(page.badge(*item) for item in cell), class_="badges") if cell else ""
    if isinstance(cell, Tinted):
        return page.badge(*cell)
    return page.nowrap(cell) if len(cell) < 16 else cell


def compiled(view: View, report: CompileReport) -> None:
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
    for target in report.targets:
        files = [file.status == "compiled" for file in report.files if file.target == target.name]
        text = f"{target.name}: {sum(files)} of {plural(len(files), 'file')} compiled"
        label, colour = ("built", "green") if target.built else ("failed", "red")
        view.line(label, text, colour)
    view.heading("Matrix")
    view.table(["operators" if report.ops else "files", *statuses, "kinds of error"], matrix)
    for rank, cause in enumerate(report.causes, 1):
        _cause(view, rank, cause)


def _cause(view: View, rank: int, cause: Cause) -> None:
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
    view.heading(f"Cause {rank}")
    view.line(f"cause {rank}", f"{reach}: {cause.kind}{scope}", "red")
    view.line("  message", cause.message + further)
    for label, text in details.items():
        if text:
            view.line(f"  {label}", text)


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def _setting(view: View, machine: Machine | None, dtype: str, peaks: Peaks) -> None:
    assert machine
    cards = f"{len(machine.cards)} × {some(dict.fromkeys(card.name for card in machine.cards))}"
    measured = [
        *([f"memory {size(peaks.bandwidth)}/s"] if peaks.bandwidth else []),
        *([f"arithmetic {peaks.arithmetic / 1e12:.3g} TFLOP/s"] if peaks.arithmetic else []),
        *([f"link {size(peaks.link)}/s"] if peaks.link else []),
    ]
    view.line("device", f"{machine.device}: {cards}, torch {machine.torch}, {dtype}")
    view.line("peaks", ", ".join(measured) or "none could be measured")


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


def coverage(view: View, report: Coverage) -> None:
    matrix: list[list[Cell]] = []
    for category in CATEGORIES:
        if rows := [row for row in report.ops if row.category == category]:
            matrix.append([category, *([Tinted(r.name, c) for r in rows if r.colour == c] for c in COLOURS)])
    _setting(view, report.machine, report.dtype, report.peaks)
    view.heading("Matrix")
    view.table(["category", *COLOURS], matrix)
    view.roofline(report.ops, report.peaks)
    view.heading("Operators")
    header = ["operator", "colour", "time", "launches", "intermediates", "strided", "reason"]
    view.table(header, [_operator(row) for row in report.ops])
    if report.not_run:
        view.heading("Not run")
    for reason in dict.fromkeys(skipped.reason for skipped in report.not_run):
        names = [skipped.name for skipped in report.not_run if skipped.reason == reason]
        view.line("not run", f"{some(names, 3)}: {reason}")


def changes(view: View, found: Sequence[ColourChange], old_file: str) -> None:
    view.heading(f"Against {old_file}")
    for change in found:
        text = f"{change.name}: {change.before} → {change.after}; {change.reason}"
        view.line(change.kind, text, _CHANGE_COLOURS.get(change.kind, "grey"))
    if not found:
        same = f"no colour changed since {old_file}, and no time of the same work by a factor of {NOTABLE}"
        view.line("same", same, "green")


def repro(view: View, found: Repro) -> None:
    colour = found.coverage.ops[0].colour if found.coverage else "red"
    view.line(colour, f"{found.name}: {found.reason}", colour)
    for file in found.files:
        view.line("wrote", str(file))
    view.is_printing = False  # The details are only for the page.
    if found.coverage:
        coverage(view, found.coverage)
    view.heading("To reproduce")
    view.listing(found.text)


def kv_measured(view: View, report: Measured) -> None:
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
    _setting(view, report.machine, report.dtype, report.peaks)
    view.line("layer", ", ".join(f"{name} {report.sizes[name]}" for name in shape))
    view.heading("One layer's decode step")
    view.table(header, rows)
    view.line("write", f"by {last.write.name}")
    for part in (last.read, last.write, last.rest):
        if part.status == "fallback":
            view.line("warning", f"{part.name}: {part.reason}", "yellow")
    view.roofline([*points, last.rest], report.peaks)


def kv_traced(view: View, report: Traced) -> None:
    rows = [
        [access, _time(time), f"{time / report.seconds:.1%}" if report.seconds else "-", name[:120]]
        for access, times in (("read", report.reads), ("write", report.writes))
        for name, time in times.items()
    ]
    steps = plural(report.decode_steps, "decode step") if report.decode_steps else "the whole trace"
    whole = "the device's busy time" if report.timed == "kernels" else "the time"
    view.line("KV share", f"{report.kv_share:.1%} of {whole} in {steps} ({_time(report.seconds)})")
    if not report.decode_steps:
        view.line("warning", "the trace does not mark its steps, so prefill is counted too", "yellow")
    if not report.writes:
        view.line("warning", "no write was recognised: see `[patterns] kv_write`", "yellow")
    view.heading("KV cache accesses")
    view.table(["access", "time", "share", report.timed[:-1]], rows)


def acceptance(view: View, report: Acceptance) -> None:
    for gate in report.gates:
        view.line(gate.status, f"{gate.gate} {gate.name}", output.GATE_COLOURS.get(gate.status, "grey"))
        if marked := [f"  {'✗' if text in gate.failures else '✓'} {text}" for text in gate.evidence]:
            view.listing("\n".join(marked))
    if report.accepted:
        view.line("accepted", "all four gates passed", "green")
    view.is_printing = False  # The details are only for the page.
    if report.compile:
        compiled(view, report.compile)
    if report.coverage:
        view.heading("Core operators")
        coverage(view, report.coverage)

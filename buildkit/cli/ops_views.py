"""What the reports on running operators say: coverage, the KV cache, and acceptance."""

from collections.abc import Mapping, Sequence

import msgspec

from buildkit.base.errors import some
from buildkit.base.units import plural, size
from buildkit.cli import ops_compile_view
from buildkit.cli.ops_report import Block, Cell, Heading, Line, Listing, PageOnly, Roofline, Table, Tinted
from buildkit.ops.acceptance import Acceptance
from buildkit.ops.catalogue import CATEGORIES
from buildkit.ops.colours import COLOURS, Peaks, Row
from buildkit.ops.coverage import Coverage
from buildkit.ops.kv import Measured, Traced
from buildkit.ops.observations import Machine
from buildkit.ops.regressions import NOTABLE, ColourChange
from buildkit.ops.repro import Repro

_CHANGE_COLOURS = {"broke": "red", "fixed": "green", "faster": "green", "slower": "yellow"}
_GATE_COLOURS = {"pass": "green", "fail": "red", "not run": "grey"}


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
    return [
        row.name,
        Tinted(row.colour, row.colour),
        _time(row.seconds),
        launches,
        scratch,
        strided,
        row.reason,
    ]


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
    details = [
        *(coverage(found.coverage) if found.coverage else []),
        Heading("To reproduce"),
        Listing(found.text),
    ]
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
    return [
        *_setting(report.machine, report.dtype, report.peaks),
        Line("layer", ", ".join(f"{name} {report.sizes[name]}" for name in shape)),
        Heading("One layer's decode step"),
        Table(header, rows),
        Line("write", f"by {last.write.name}"),
        *(
            Line("warning", f"{p.name}: {p.reason}", "yellow")
            for p in (last.read, last.write, last.rest)
            if p.status == "fallback"
        ),
        Roofline([*points, last.rest], report.peaks),
    ]


def kv_traced(report: Traced) -> list[Block]:
    def rows(kind: str, times: Mapping[str, float]) -> list[list[Cell]]:
        return [
            [kind, _time(time), f"{time / report.seconds:.1%}", name[:120]] for name, time in times.items()
        ]

    steps = plural(report.decode_steps, "decode step") if report.decode_steps else "the whole trace"
    whole = "the device's busy time" if report.timed == "kernels" else "the time"
    blocks: list[Block] = [
        Line("KV share", f"{report.kv_share:.1%} of {whole} in {steps} ({_time(report.seconds)})")
    ]
    if not report.decode_steps:
        blocks.append(
            Line("warning", "the trace does not mark its steps, so prefill is counted too", "yellow")
        )
    if not report.writes:
        blocks.append(Line("warning", "no write was recognised: see `[patterns] kv_write`", "yellow"))
    table = Table(
        ["access", "time", "share", report.timed[:-1]],
        rows("read", report.reads) + rows("write", report.writes),
    )
    return [*blocks, Heading("KV cache accesses"), table]


def acceptance(report: Acceptance) -> list[Block]:
    blocks: list[Block] = []
    for gate in report.gates:
        blocks.append(Line(gate.status, f"{gate.gate} {gate.name}", _GATE_COLOURS[gate.status]))
        marked = [f"  {'✗' if text in gate.failures else '✓'} {text}" for text in gate.evidence]
        blocks += [Listing("\n".join(marked))] if marked else []
    if report.accepted:
        blocks.append(Line("accepted", "all four gates passed", "green"))
    details = ops_compile_view.compiled(report.compile) if report.compile else []
    if report.coverage:
        details += [Heading("Core operators"), *coverage(report.coverage)]
    return [*blocks, PageOnly(details)]

"""What the report of `ops compile` says."""

from typing import get_args

from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.cli.ops_report import Block, Cell, Heading, Line, Table, Tinted
from buildkit.ops.catalogue import CATEGORIES
from buildkit.ops.causes import Cause, CompileReport, Scope

_COLOURS = {"compiled": "green", "not built": "grey", "no code": "grey"}
_ALWAYS_SHOWN = ("compiled", "own error", "shared header")


def compiled(report: CompileReport) -> list[Block]:
    # A project that registers nothing with torch is shown by its files.
    items = report.ops or report.files
    statuses = [
        s
        for s in ("compiled", *get_args(Scope), "no code")
        if s in _ALWAYS_SHOWN or any(i.status == s for i in items)
    ]
    matrix: list[list[Cell]] = []
    for category in CATEGORIES:
        own = [item for item in items if item.category == category]
        cells = [[Tinted(i.name, _COLOURS.get(s, "red")) for i in own if i.status == s] for s in statuses]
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

"""One build as a page: its six identities, its gates, its timeline, its kernels and its patch."""

import time
from pathlib import Path

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.cli import page
from buildkit.cli.page import Markup, badge, tag
from buildkit.model.record import Record
from buildkit.verify.build_report import BuildReport

_COLOURS = {"pass": "green", "fail": "red", "unproven": "yellow"}
_STEP_COLOURS = {"compile": "--blue", "link": "--green", "hipify": "--yellow"}
_DIFF_COLOURS = {"+": "--green", "-": "--red", "@": "--blue"}
_MOST_ROWS, _MOST_PATCH_LINES = 300, 5000


def write(path: Path, report: BuildReport, names: list[str]) -> None:
    record = report.record
    about = [_when(record.created), units.duration(record.seconds), f"preset {record.preset}", *record.archs]
    page.write(
        path,
        " ".join([f"{record.package} build {record.id}", *(f"({name})" for name in names)]),
        tag("p", " · ".join([*about, f"accelerate {record.accelerate}", record.python]), class_="dim"),
        tag("h2", "From the edit to the request"),
        _chain(report),
        tag("h2", "Gates"),
        _gates(report),
        tag("h2", "Timeline"),
        _timeline(record),
        tag("h2", f"Kernels that differ from build {report.earlier}" if report.earlier else "Kernels"),
        _kernels(report.kernels),
        tag("h2", "Patch"),
        _patch(report.patch),
    )


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _chain(report: BuildReport) -> Markup:
    record, gates = report.record, {gate.number: gate for gate in report.gates}
    built = [target.evidence for name, target in record.targets.items() if name in record.built]
    libraries = [(path, record.outputs()[path]) for path in record.libraries()]
    compiled = [
        source
        for evidence in built
        for outcome in ("compiled", "cached")
        for source in evidence.sources(outcome)
    ]

    sizes = some(f"{path} ({units.size(file.size)})" for path, file in libraries)

    def seen(number: int) -> str:
        return next(iter(gates[number].evidence), "") if number in gates else "not judged"

    rows = [
        (1, "source", some(record.changed, 8) or f"commit {(record.head or 'unknown')[:12]}"),
        (
            2,
            "hipified",
            some((source for evidence in built for source in evidence.hipified), 8)
            or "nothing was translated anew",
        ),
        (
            2,
            "built",
            f"{some(compiled, 8) or 'no source'} → {sizes}",
        ),
        (3, "installed", some(f"{path} sha256 {file.sha256}" for path, file in libraries)),
        (5, "mapped", seen(5)),
        (6, "dispatched", seen(6)),
    ]
    return page.table(
        ("identity", "", "evidence"),
        [
            (
                tag("span", f"{position}  {name}", class_="nowrap"),
                _status(gates[number].status if number in gates else "unproven"),
                text,
            )
            for position, (number, name, text) in enumerate(rows, 1)
        ],
    )


def _status(status: str) -> Markup:
    return badge(status, _COLOURS[status])


def _gates(report: BuildReport) -> Markup:
    if not report.gates:
        return tag("p", "This build is not pinned, and `buildkit run` never judged it.", class_="dim")
    rows = [
        (
            tag("span", f"{gate.number}  {gate.name}", class_="nowrap"),
            _status(gate.status),
            page.join([*(tag("p", line) for line in gate.evidence), tag("p", gate.hint, class_="dim")]),
        )
        for gate in report.gates
    ]
    when = f"From the run of {_when(report.judged)}." if report.judged else "Judged when this page was made."
    return page.join([tag("p", when, class_="dim"), page.table(("gate", "", "evidence"), rows)])


def _timeline(record: Record) -> Markup:
    if not record.timeline:
        return tag("p", "Nothing had to be compiled.", class_="dim")
    total = max(step.start + step.seconds for step in record.timeline) or 1
    rows = []
    for step in sorted(record.timeline, key=lambda step: step.start)[:_MOST_ROWS]:
        shape = f"margin-left:{step.start / total:.1%};width:{step.seconds / total:.1%};min-width:2px;height:1.1em"
        bar = tag("div", style=f"{shape};background:var({_STEP_COLOURS.get(step.label, '--grey')})")
        rows.append(
            (
                f"{step.label} {step.name}",
                tag("span", units.duration(step.seconds), class_="nowrap"),
                tag("div", bar, style="min-width:45vw"),
            )
        )
    return page.table(("step", "took", f"0 to {units.duration(total)}"), rows)


def _kernels(rows: list[tuple[str, str, str]]) -> Markup:
    if not rows:
        return tag("p", "None.", class_="dim")
    shown = [(tag("code", name), arch, figures or "code only") for name, arch, figures in rows[:_MOST_ROWS]]
    more = f"And {len(rows) - _MOST_ROWS} more: see `buildkit kernels`." if len(rows) > _MOST_ROWS else ""
    return page.join([page.table(("kernel", "arch", "change"), shown), tag("p", more, class_="dim")])


def _patch(patch: str | None) -> Markup:
    if not patch:
        reason = "The checkout had no usable git." if patch is None else "The sources are the baseline's."
        return tag("p", reason, class_="dim")
    lines = patch.splitlines(keepends=True)
    shown = [
        tag("span", line, style=f"color:var({_DIFF_COLOURS[line[0]]})") if line[0] in _DIFF_COLOURS else line
        for line in lines[:_MOST_PATCH_LINES]
    ]
    more = f"And {len(lines) - len(shown)} more lines, in source.patch." if len(lines) > len(shown) else ""
    return page.join([tag("pre", *shown), tag("p", more, class_="dim")])

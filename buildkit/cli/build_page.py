"""One build as a page: its six identities, its gates, its timeline, its kernels and its patch."""

from pathlib import Path

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.cli import output, page
from buildkit.cli.page import Markup, badge, note, nowrap, tag
from buildkit.model.record import Record
from buildkit.verify.build_report import BuildReport

_STEP_COLOURS = {"compile": "--blue", "link": "--green", "hipify": "--yellow"}
_DIFF_COLOURS = {"+": "--green", "-": "--red", "@": "--blue"}
_MOST_ROWS, _MOST_PATCH_LINES = 300, 5000


def write(path: Path, report: BuildReport, names: list[str]) -> None:
    record = report.record
    made = output.date(record.created, seconds=True)
    about = [made, units.duration(record.seconds), f"preset {record.preset}", *record.archs]
    page.write(
        path,
        " ".join([f"{record.package} build {record.id}", *(f"({name})" for name in names)]),
        note(" · ".join([*about, f"accelerate {record.accelerate}", record.python])),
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


def _chain(report: BuildReport) -> Markup:
    record, gates = report.record, {gate.number: gate for gate in report.gates}
    built = [target.evidence for name, target in record.targets.items() if name in record.built]
    libraries = [(path, record.outputs()[path]) for path in record.libraries()]
    compiled = [path for each in built for how in ("compiled", "cached") for path in each.sources(how)]
    hipified = [path for each in built for path in each.hipified]
    sizes = some(f"{path} ({units.size(file.size)})" for path, file in libraries)

    def seen(number: int) -> str:
        return next(iter(gates[number].evidence), "") if number in gates else "not judged"

    # Each identity, with the gate that judges it.
    identities = [
        (1, "source", some(record.changed, 8) or f"commit {(record.head or 'unknown')[:12]}"),
        (2, "hipified", some(hipified, 8) or "nothing was translated anew"),
        (2, "built", f"{some(compiled, 8) or 'no source'} → {sizes}"),
        (3, "installed", some(f"{path} sha256 {file.sha256}" for path, file in libraries)),
        (5, "mapped", seen(5)),
        (6, "dispatched", seen(6)),
    ]
    rows = [
        _row(position, name, gates[gate].status if gate in gates else "unproven", text)
        for position, (gate, name, text) in enumerate(identities, 1)
    ]
    return page.table(("identity", "", "evidence"), rows)


def _row(number: int, name: str, status: str, evidence: str) -> list[str]:
    return [nowrap(f"{number}  {name}"), badge(status, output.GATE_COLOURS[status]), evidence]


def _gates(report: BuildReport) -> Markup:
    if not report.gates:
        return note("This build is not pinned, and `buildkit run` never judged it.")
    rows = []
    for gate in report.gates:
        evidence = page.join([*(tag("p", line) for line in gate.evidence), note(gate.hint)])
        rows.append(_row(gate.number, gate.name, gate.status, evidence))
    when = "Judged when this page was made."
    if report.judged:
        when = f"From the run of {output.date(report.judged, seconds=True)}."
    return page.join([note(when), page.table(("gate", "", "evidence"), rows)])


def _timeline(record: Record) -> Markup:
    if not record.timeline:
        return note("Nothing had to be compiled.")
    total = max(step.start + step.seconds for step in record.timeline) or 1
    rows = []
    for step in sorted(record.timeline, key=lambda step: step.start)[:_MOST_ROWS]:
        shape = f"margin-left:{step.start / total:.1%};width:{step.seconds / total:.1%};min-width:2px;height:1.1em"
        bar = tag("div", style=f"{shape};background:var({_STEP_COLOURS.get(step.label, '--grey')})")
        took = nowrap(units.duration(step.seconds))
        rows.append((f"{step.label} {step.name}", took, tag("div", bar, style="min-width:45vw")))
    return page.table(("step", "took", f"0 to {units.duration(total)}"), rows)


def _kernels(rows: list[tuple[str, str, str]]) -> Markup:
    if not rows:
        return note("None.")
    shown = [(tag("code", name), arch, figures or "code only") for name, arch, figures in rows[:_MOST_ROWS]]
    more = f"And {len(rows) - _MOST_ROWS} more: see `buildkit kernels`." if len(rows) > _MOST_ROWS else ""
    return page.join([page.table(("kernel", "arch", "change"), shown), note(more)])


def _patch(patch: str | None) -> Markup:
    if not patch:
        return note("The checkout had no usable git." if patch is None else "The sources are the baseline's.")
    lines = patch.splitlines(keepends=True)
    shown = [
        tag("span", line, style=f"color:var({_DIFF_COLOURS[line[0]]})") if line[0] in _DIFF_COLOURS else line
        for line in lines[:_MOST_PATCH_LINES]
    ]
    more = f"And {len(lines) - len(shown)} more lines, in source.patch." if len(lines) > len(shown) else ""
    return page.join([tag("pre", *shown), note(more)])

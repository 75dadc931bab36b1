"""A sweep as one page: each point's change with its margin, best first."""

from pathlib import Path

from buildkit.cli import page
from buildkit.cli.page import Markup, tag
from buildkit.tune.points import Point
from buildkit.tune.sweep import BestShape, SweepReport

_WIDTH, _LABELS, _FIGURES, _ROW = 900, 280, 120, 24


def conclusion(report: SweepReport) -> list[str]:
    best, *others = report.points
    if not report.edits:
        return [f"no combination is clearly better than the unchanged checkout, build {report.baseline}"]
    tied = [_label(point) for point in others if point.is_good and _is_tied(point, best)]
    tie = f", though within the margins of {' and '.join(tied)}" if tied else ""
    edits = [f"  {place}: {text}" for place, text in report.edits]
    return [f"build {best.build} is the best{tie}. To keep it:", *edits]


def _is_tied(one: Point, other: Point) -> bool:
    return abs((one.change or 0) - (other.change or 0)) <= (one.margin or 0) + (other.margin or 0)


def write(path: Path, report: SweepReport) -> None:
    rows = []
    for point in report.points:
        result = page.badge(point.result, _tone(report, point))
        rows.append([_label(point), point.made, result, point.in_words, point.detail])
    way = "higher" if report.more_is_better else "lower"
    against = f"against build {report.baseline}, the unchanged checkout"
    caption = tag("p", f"The change in {report.metric} {against}; {way} is better.")
    table = page.table(["values", "build", "result", "change", ""], rows)
    rows = [[shape.op, _label(shape), shape.in_words, shape.arguments] for shape in report.shapes]
    shapes = [page.table(["op", "best for it", "change", "arguments"], rows)] if rows else []
    page.write(
        path, "Sweep", caption, _plot(report), tag("pre", "\n".join(conclusion(report))), table, *shapes
    )


def _label(point: Point | BestShape) -> str:
    return " ".join(f"{name.rpartition(':')[2]}={text}" for name, text in point.values.items())


def _tone(report: SweepReport, point: Point) -> str:
    if not point.is_good:
        return "red"
    if point.within_noise:
        return "grey"
    return "green" if ((point.change or 0) > 0) == report.more_is_better else "yellow"


def _plot(report: SweepReport) -> Markup:
    points = [(point, point.change or 0, point.margin or 0) for point in report.points if point.is_good]
    low = min([0, *(change - margin for _, change, margin in points)])
    high = max([1e-9, *(change + margin for _, change, margin in points)])

    def x(percent: float) -> float:
        return round(_LABELS + (percent - low) / (high - low) * (_WIDTH - _LABELS - _FIGURES), 1)

    height = _ROW * len(points)
    shapes = [tag("line", x1=x(0), x2=x(0), y1=0, y2=height, stroke="var(--dim)")]
    for number, (point, change, margin) in enumerate(points):
        y, fill = _ROW * number + _ROW // 2, f"var(--{_tone(report, point)})"
        width = round(abs(x(change) - x(0)), 1)
        shapes += [
            tag("text", _label(point), x=_LABELS - 10, y=y + 4, text_anchor="end"),
            tag("rect", x=min(x(0), x(change)), y=y - 7, width=width, height=14, fill=fill),
            tag("line", x1=x(change - margin), x2=x(change + margin), y1=y, y2=y, stroke="var(--ink)"),
            tag("text", point.in_words, x=_WIDTH - _FIGURES + 10, y=y + 4),
        ]
    box = f"0 0 {_WIDTH} {max(height, 1)}"
    return tag("svg", *shapes, viewBox=box, role="img", aria_label="The change of each point")

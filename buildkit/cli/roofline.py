"""The roofline plot: each operator's rate against its arithmetic intensity, under the measured peaks."""

import functools
import math
from collections.abc import Sequence

from buildkit.cli.page import Markup, join, note, tag
from buildkit.ops.colours import Peaks, Row

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 940, 20, 420
# The page's yellow is dark enough to read as text, and a dot of it looks brown.
_FILLS = {"green": "var(--green)", "yellow": "#e0a800", "red": "var(--red)"}
_HALO = "stroke: var(--page); stroke-width: 4; paint-order: stroke"
_LINE_HEIGHT = 13
_CHARACTER_WIDTH = 6.6


def plot(rows: Sequence[Row], peaks: Peaks) -> Markup:
    timed = [row for row in rows if row.seconds and row.bytes and row.bound != "link"]
    if not timed or not peaks.bandwidth:
        return Markup("")
    points = [(row, *_position(row)) for row in timed]
    ceiling = peaks.arithmetic or max(rate for *_, rate in points) * 10
    ridge = ceiling / peaks.bandwidth
    least, most = _decades([ridge / 10, ridge * 3, *(intensity for _, intensity, _ in points)])
    low, high = _decades([ceiling, peaks.bandwidth * 10**least, *(rate for *_, rate in points)])

    def x(intensity: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log10(intensity) - least) / (most - least), 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(rate) - low) / (high - low), 1)

    parts: list[str] = []
    for at in (10.0**power for power in range(least, most + 1)):
        parts.append(tag("line", x1=x(at), x2=x(at), y1=_TOP, y2=_BOTTOM, stroke="var(--line)"))
        parts.append(tag("text", f"{at:g}", x=x(at), y=_BOTTOM + 18, text_anchor="middle"))
    for at in (10.0**power for power in range(low, high + 1)):
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(at), y2=y(at), stroke="var(--line)"))
        parts.append(tag("text", f"{at / 1e9:,.12g}", x=_LEFT - 6, y=y(at) + 4, text_anchor="end"))
    roof = [(10**least, peaks.bandwidth * 10**least), (ridge, ceiling)]
    roof += [(10**most, ceiling)] if peaks.arithmetic else []
    corners = " ".join(f"{x(intensity)},{y(rate)}" for intensity, rate in roof)
    parts.append(tag("polyline", points=corners, fill="none", stroke="var(--blue)", stroke_width=2))
    axis_title = functools.partial(tag, "text", text_anchor="middle")
    parts.append(axis_title("operations per byte", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 40))
    parts.append(axis_title("GFLOP/s", transform=f"translate(14 {_BOTTOM / 2}) rotate(-90)"))

    taken = [(x(intensity), y(rate), 0.0) for _, intensity, rate in points]
    for row, intensity, rate in sorted(points, key=lambda point: point[0].colour == "green"):
        at_x, at_y = x(intensity), y(rate)
        hover, fill = tag("title", f"{row.name}: {row.reason}"), _FILLS[row.colour]
        parts.append(tag("circle", hover, cx=at_x, cy=at_y, r=5, fill=fill, stroke="var(--page)"))
        parts.append(_label(row.name.rpartition("::")[2], at_x, at_y, taken))
    caption = (
        "The line is the peak measured in this run. An operator that mostly moves data is drawn at one "
        "operation per element moved. Point at a dot for its name and reason."
    )
    svg = tag("svg", *parts, viewBox=f"0 0 960 {_BOTTOM + 50}", role="img", aria_label="Roofline plot")
    return join([tag("h2", "Roofline"), svg, note(caption)])


def _position(row: Row) -> tuple[float, float]:
    assert row.bytes and row.seconds
    operations = row.flops or row.bytes / (4 if row.dtype == "float32" else 2)
    return operations / row.bytes, operations / row.seconds


def _decades(values: Sequence[float]) -> tuple[int, int]:
    return math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values)))


def _label(text: str, x: float, y: float, taken: list[tuple[float, float, float]]) -> str:
    """A label beside its dot, if it covers no other dot or label. `taken` holds their left, middle and width."""
    width = len(text) * _CHARACTER_WIDTH
    for left in (x + 9, x - 9 - width):
        free = all(
            abs(middle - y) >= _LINE_HEIGHT or start > left + width + 4 or start + length < left - 4
            for start, middle, length in taken
        )
        if free and left >= _LEFT and left + width <= _RIGHT + 20:
            taken.append((left, y, width))
            anchor, edge = ("start", left) if left > x else ("end", x - 9)
            return tag("text", text, x=edge, y=y + 4, text_anchor=anchor, style=_HALO)
    return ""

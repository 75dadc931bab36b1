"""Samples, and how they are printed."""

from statistics import median
from typing import NamedTuple


class Row(NamedTuple):
    """A ratio of medians, `baseline` over `ours`, that should be at least `goal`."""

    case: str
    baseline: list
    ours: list
    goal: float | None

    def summary(self):
        ratio = median(self.baseline) / median(self.ours)
        sides = {"baseline": self.baseline, "buildkit": self.ours}
        spreads = {
            side: {"median_s": median(times), "min_s": min(times), "max_s": max(times), "runs": len(times)}
            for side, times in sides.items()
        }
        return {
            "case": self.case,
            **spreads,
            "ratio": ratio,
            "goal": self.goal,
            "met": not self.goal or ratio >= self.goal,
        }


class Limit(NamedTuple):
    """A figure that should stay under `limit`."""

    case: str
    value: float
    unit: str
    limit: float

    def summary(self):
        return self._asdict() | {"met": self.value <= self.limit}


def line(summary):
    verdict = "" if summary["met"] else "  MISSED"
    if "limit" in summary:
        return f"{summary['case']:52} {summary['value']:.2f} {summary['unit']}  (at most {summary['limit']:g}){verdict}"
    sides = [
        "{median_s:.2f} s ({min_s:.2f}-{max_s:.2f}, n={runs})".format(**summary[side])
        for side in ("baseline", "buildkit")
    ]
    goal = f"  (at least {summary['goal']:g})" if summary["goal"] else ""
    return f"{summary['case']:52} {sides[0]:32} {sides[1]:32} {summary['ratio']:.2f}x{goal}{verdict}"


HEADER = f"{'case':52} {'baseline: median (spread)':32} {'buildkit':32} ratio"

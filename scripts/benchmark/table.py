"""Samples, and how they are printed."""

from statistics import median
from typing import NamedTuple


class Row(NamedTuple):
    """A ratio of medians, `baseline` over `ours`, that should be at least `goal`."""

    case: str
    baseline: list
    ours: list
    goal: float | None
    # About how many seconds `ours` would take with cores for all that can run side by side.
    critical_path: float | None = None

    @property
    def ratio(self):
        return median(self.baseline) / median(self.ours)

    def summary(self):
        sides = {"baseline": self.baseline, "buildkit": self.ours}
        spreads = {
            side: {"median_s": median(times), "min_s": min(times), "max_s": max(times), "runs": len(times)}
            for side, times in sides.items()
        }
        return {
            "case": self.case,
            **spreads,
            "ratio": self.ratio,
            "goal": self.goal,
            "critical_path_s": self.critical_path,
            "met": not self.goal or self.ratio >= self.goal,
        }


class Limit(NamedTuple):
    """A figure that should stay under `limit`, or be `at_least` that."""

    case: str
    value: float
    unit: str
    limit: float
    at_least: bool = False

    def summary(self):
        return self._asdict() | {
            "met": self.value >= self.limit if self.at_least else self.value <= self.limit
        }


def line(summary):
    verdict = "" if summary["met"] else "  MISSED"
    if "limit" in summary:
        bound = f"at {'least' if summary['at_least'] else 'most'} {summary['limit']:g}"
        return f"{summary['case']:52} {summary['value']:.2f} {summary['unit']}  ({bound}){verdict}"
    sides = [
        "{median_s:.2f} s ({min_s:.2f}-{max_s:.2f}, n={runs})".format(**summary[side])
        for side in ("baseline", "buildkit")
    ]
    goal = f"  (at least {summary['goal']:.3g})" if summary["goal"] else ""
    goal += f"  critical path {summary['critical_path_s']:.1f} s" if summary["critical_path_s"] else ""
    return f"{summary['case']:52} {sides[0]:32} {sides[1]:32} {summary['ratio']:.2f}x{goal}{verdict}"


HEADER = f"{'case':52} {'baseline: median (spread)':32} {'buildkit':32} ratio"

"""The difference between two sets of measurements, and whether it is more than their noise."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}
_FOUR_IN_FIVE = 0.9


class Sample(Struct, frozen=True):
    values: list[float]
    mean: float
    # The standard deviation; None for a single value.
    deviation: float | None


class MetricChange(Struct, frozen=True):
    """`change` and its `margin` are percentages of `a`'s mean; None where they cannot be had."""

    a: Sample
    b: Sample
    change: float | None
    margin: float | None
    within_noise: bool
    # The least change, in percent, that such runs would show four times in five.
    detectable: float | None = None


def _sample(values: Sequence[float]) -> Sample:
    return Sample(
        list(values), statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
    )


def order_of_pair(number: int) -> tuple[int, int]:
    """A, B, B, A: neither is always the one that runs first."""
    return (1, 0) if number % 2 else (0, 1)


def paired(first: Sequence[float], second: Sequence[float]) -> MetricChange:
    """For runs that were made two by two, so that the machine's drift cancels. One pair shows no noise."""
    a, b = _sample(first), _sample(second)
    change = 100 * (b.mean - a.mean) / a.mean if a.mean else None
    if change is None or len(first) < 2:
        return MetricChange(a, b, change, None, True)
    gaps = [after - before for before, after in zip(first, second, strict=True)]
    t = _T[max(degrees for degrees in _T if degrees < len(gaps))]
    unit = 100 * statistics.stdev(gaps) / math.sqrt(len(gaps)) / abs(a.mean)
    return MetricChange(a, b, change, t * unit, abs(change) <= t * unit, (t + _FOUR_IN_FIVE) * unit)

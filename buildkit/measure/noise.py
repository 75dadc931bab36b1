"""The difference between two sets of measurements, and whether it is more than their noise."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from buildkit.model.replay import CallResult, Timing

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


# MERGED From the times of A, of a second copy of A, and of B: the change, and how far it can be trusted.


BLOCKS = 6
# The least margin, in percent, by whether the device is the CPU and whether the builds share a process.
_FLOORS = {(False, True): 0.15, (False, False): 1.0, (True, True): 1.0, (True, False): 5.0}
_STANDARD_ERRORS = 3
# In calls. It matters only if there are no others.
_WARM_UP_WEIGHT = 0.001
# A quiet card gives the same time to within this, nearly every time.
_STEADY = 0.05


class Block(NamedTuple):
    """Seconds a call, round by round."""

    a: list[float]
    twin: list[float]
    b: list[float]


def of_blocks(blocks: Sequence[Block], *, on_cpu: bool, shared: bool) -> Timing:
    """Rounds of one block are not independent, so the error comes from the blocks; what the twin shows is added."""
    real = [_ratio(block.b, block.a) for block in blocks]
    null = [_ratio(block.twin, block.a) for block in blocks]
    deviation = math.sqrt((statistics.variance(real) + statistics.variance(null)) / 2)
    error = _STANDARD_ERRORS * deviation / math.sqrt(len(blocks)) + abs(statistics.fmean(null))
    middle = statistics.fmean(real)
    return _timing(100 * math.expm1(middle), 100 * math.exp(middle) * error + _FLOORS[on_cpu, shared])


def total(calls: Sequence[CallResult]) -> Timing:
    """The errors are added, as the calls ran one after another on one machine."""
    rows = [
        (max(call.count - call.dummies, _WARM_UP_WEIGHT) * call.a_seconds, call.change, call.margin)
        for call in calls
        if call.a_seconds and call.change is not None and call.margin is not None
    ]
    if not rows:
        return Timing()
    weights, changes, margins = zip(*rows, strict=True)
    mean, margin = (
        sum(w * x for w, x in zip(weights, each, strict=True)) / sum(weights) for each in (changes, margins)
    )
    return _timing(mean, margin)


def is_unsteady(blocks: Sequence[Block]) -> bool:
    times = [seconds for block in blocks for seconds in block.a]
    usual = statistics.median(times)
    return sum(abs(seconds - usual) > _STEADY * usual for seconds in times) > len(times) / 4


def _ratio(times: list[float], others: list[float]) -> float:
    """As a logarithm, so that twice as fast and twice as slow weigh the same."""
    return statistics.median(
        math.log(max(x, 1e-12) / max(y, 1e-12)) for x, y in zip(times, others, strict=True)
    )


def _timing(percent: float, margin: float) -> Timing:
    return Timing(change=round(percent, 3), margin=round(margin, 3), within_noise=abs(percent) <= margin)

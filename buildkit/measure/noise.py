"""The change from A to B, and whether it is more than the noise."""

# The method is a paired t-interval. Each round of turns gives one difference between B and A, in which the
# machine's drift cancels, and the margin is a multiple of the standard error of their mean.
# For runs of a command, the multiple is Student's t. For a replay it is fixed, the differences are log ratios,
# and a twin of A is the control: its variance is pooled with B's, and its bias is added to the margin.

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from buildkit.model.replay import CallResult, Timing

BLOCKS = 6
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}
_FOUR_IN_FIVE = 0.9
_REPLAY_T = 3
# A replay's least margin, in percent, by whether the device is the CPU and whether the builds share a process.
_FLOORS = {(False, True): 0.15, (False, False): 1.0, (True, True): 1.0, (True, False): 5.0}
# In calls. It matters only if there are no others.
_WARM_UP_WEIGHT = 0.001
# A quiet card gives the same time to within this, nearly every time.
_STEADY = 0.05


class Sample(Struct, frozen=True):
    values: list[float]
    mean: float
    # The standard deviation; None for a single value.
    deviation: float | None


class MetricChange(Struct, frozen=True):
    """One figure's change and its margin, in percent of `a`'s mean; None where they cannot be had."""

    a: Sample
    b: Sample
    change: float | None
    margin: float | None
    within_noise: bool
    # The least change, in percent, that such runs would show four times in five.
    detectable: float | None = None


class Block(NamedTuple):
    """The seconds that a call took, round by round. Rounds of one block are not independent."""

    a: list[float]
    twin: list[float]
    b: list[float]


def of_runs(a: Sequence[Mapping[str, float]], b: Sequence[Mapping[str, float]]) -> dict[str, MetricChange]:
    """The change of each figure that every run gave."""
    names = [name for name in a[0] if all(name in run for run in (*a, *b))]
    return {name: paired([run[name] for run in a], [run[name] for run in b]) for name in names}


def paired(first: Sequence[float], second: Sequence[float]) -> MetricChange:
    """The change of a figure that was measured two by two. One pair shows no noise."""
    a, b = _sample(first), _sample(second)
    change = 100 * (b.mean - a.mean) / abs(a.mean) if a.mean else None
    if change is None or len(first) < 2:
        return MetricChange(a, b, change, None, True)
    gaps = [after - before for before, after in zip(first, second, strict=True)]
    t = _T[max(degrees for degrees in _T if degrees < len(gaps))]
    error = 100 * _standard_error(gaps) / abs(a.mean)
    return MetricChange(a, b, change, t * error, abs(change) <= t * error, (t + _FOUR_IN_FIVE) * error)


def of_blocks(blocks: Sequence[Block], *, on_cpu: bool, shared: bool) -> Timing:
    """The change of a replayed call's time. Each block counts as one pair."""
    gaps = [_log_ratio(block.b, block.a) for block in blocks]
    control = [_log_ratio(block.twin, block.a) for block in blocks]
    margin = _REPLAY_T * _standard_error(gaps, control) + abs(statistics.fmean(control))
    mean = statistics.fmean(gaps)
    return _timing(100 * math.expm1(mean), 100 * math.exp(mean) * margin + _FLOORS[on_cpu, shared])


def total(calls: Sequence[CallResult]) -> Timing:
    """The change of all calls' time. Their margins add up, as they ran one after another on one machine."""
    seconds = change = margin = 0.0
    for call in calls:
        if call.a_seconds and call.change is not None and call.margin is not None:
            weight = max(call.count - call.dummies, _WARM_UP_WEIGHT) * call.a_seconds
            seconds += weight
            change += weight * call.change
            margin += weight * call.margin
    return _timing(change / seconds, margin / seconds) if seconds else Timing()


def is_unsteady(blocks: Sequence[Block]) -> bool:
    times = [seconds for block in blocks for seconds in block.a]
    usual = statistics.median(times)
    return sum(abs(seconds - usual) > _STEADY * usual for seconds in times) > len(times) / 4


def _standard_error(*samples: Sequence[float]) -> float:
    """The standard error of a sample's mean, from the pooled variance of samples of one size."""
    return math.hypot(*map(statistics.stdev, samples)) / math.sqrt(sum(map(len, samples)))


def _sample(values: Sequence[float]) -> Sample:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Sample(list(values), statistics.fmean(values), deviation)


def _log_ratio(times: list[float], others: list[float]) -> float:
    """The median ratio as a logarithm, so that twice as fast and twice as slow weigh the same."""
    pairs = zip(times, others, strict=True)
    return statistics.median(math.log(max(x, 1e-12) / max(y, 1e-12)) for x, y in pairs)


def _timing(percent: float, margin: float) -> Timing:
    return Timing(change=round(percent, 3), margin=round(margin, 3), within_noise=abs(percent) <= margin)

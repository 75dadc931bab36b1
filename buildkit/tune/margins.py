"""From the times of A, of a second copy of A, and of B: the change, and how far it can be trusted."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from buildkit.model.replay import CallResult, Timing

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


def change(blocks: Sequence[Block], *, on_cpu: bool, shared: bool) -> Timing:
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

"""Colours and regressions from given timings."""

import pytest

from buildkit.measure.catalogue import Catalogue
from buildkit.ops import colours, coverage
from buildkit.ops.colours import Peaks, Row
from buildkit.ops.coverage import Coverage
from buildkit.ops.observations import Observation, Outcome

CATALOGUE = Catalogue()
PEAKS = Peaks(bandwidth=1e12, arithmetic=1e14)


def judged(seconds, name="aten::relu", **facts):
    seen = Observation(contiguous=Outcome("right", seconds=seconds), **{"bytes": 1e9, **facts})
    return colours.judge(CATALOGUE.entries[name], seen, PEAKS, CATALOGUE.patterns["fallback"])


@pytest.mark.parametrize(
    ("seconds", "facts", "colour", "reason"),
    [
        (0.002, {}, "green", "native and fast: 50% of the bandwidth peak"),
        (0.00502, {}, "yellow", "slow: 19% of the bandwidth peak"),
        (0.02, {"kernels": ["a", "b"]}, "yellow", "slow: 5.0% of the bandwidth peak, in 2 launches"),
        (0.02, {"flops": 1e12}, "green", "native and fast: 50% of the arithmetic peak"),
        (0.002, {"through_host": True}, "yellow", "fallback: its data goes to the CPU and back"),
        (0.002, {"strided": Outcome("right", seconds=0.005)}, "green", "native and fast"),
        (0.002, {"strided": Outcome("right", seconds=0.04)}, "yellow", "layout mismatch: 20 times slower"),
        (0.002, {"step": "strided", "death": Outcome("crash")}, "red", "layout mismatch"),
        (0.002, {"strided": Outcome("error"), "healthy": False}, "red", "layout mismatch"),
        (0.002, {"scratch": 4e9, "half_scratch": 2e9}, "green", "native and fast"),
        (0.002, {"scratch": 4e9, "half_scratch": 1e9}, "yellow", "fallback: not fused"),
        (0.002, {"scratch": 4e6, "half_scratch": 1e6}, "green", "native and fast"),
        (0.002, {"name": "_C::silu_and_mul", "strided": Outcome("wrong")}, "green", "native and fast"),
    ],
)
def test_colour_and_reason(seconds, facts, colour, reason):
    row = judged(seconds, **facts)
    assert row.colour == colour
    assert row.reason.startswith(reason)


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        (judged(0.002), judged(0.0023), []),
        (judged(0.002), judged(0.0034), ["slower"]),
        (judged(0.002), judged(0.02), ["broke"]),
        (judged(0.0048), judged(0.0052), ["borderline"]),
        (judged(0.001), judged(0.004), ["slower"]),
        (judged(0.02), judged(0.02, through_host=True), ["broke"]),
        (judged(0.002), None, ["broke"]),
        (Row("aten::relu", colour="red"), Row("aten::relu", colour="red"), []),
        (None, Row("aten::relu", colour="red"), ["new"]),
    ],
)
def test_what_counts_as_a_regression(before, after, kinds):
    old, new = (Coverage(ops=[row] if row else []) for row in (before, after))
    assert [change.kind for change in coverage.changes(old, new, None)] == kinds

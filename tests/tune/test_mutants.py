"""No wrong kernel passes, and hardly a right one is refused. MUTANTS of each are tried, from MUTANT_SEED on."""

import itertools
import os

import pytest

from tests.tune.conftest import Op

COUNT, FIRST = int(os.environ.get("MUTANTS", "50")), int(os.environ.get("MUTANT_SEED", "0"))


@pytest.mark.parametrize("truth", ["wrong", "right"])
def test_the_verdict_is_that_of_a_reference_in_float64(bench, truth):
    from tests.tune.mutants import Case

    op, misjudged = Op("toy::f(Tensor(a!) out, Tensor x, Tensor y) -> ()"), []
    cases = (Case(seed, is_wrong=truth == "wrong") for seed in itertools.count(FIRST))
    for case in itertools.islice((case for case in cases if case.truth() == truth), COUNT):
        service = bench()
        for _ in range(case.chance.choice([0, 3])):
            service.call(op, case.empty(), case.x * 0, case.y)
        service.call(op, case.empty(), case.x, case.y)
        found = service.verdict(op, case.op(case.a), case.op(case.b, case.slip))
        if found.is_right != (truth == "right"):
            misjudged.append(f"{case}: {found}")
    print(f"{len(misjudged)} of {COUNT} {truth} ones were misjudged", *misjudged, sep="\n")
    assert len(misjudged) <= (COUNT // 50 if truth == "right" else 0)

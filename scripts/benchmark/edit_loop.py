"""The edit loop, whole command against whole command. Each case yields rows of samples."""

import sys
import time

from checkout import SKINNY
from sampler import Sampler
from table import Limit, Row

COLD_SECONDS = "cold-seconds"


def in_turn(number, *steps):
    """Runs the steps, each round in the other order, so that a drifting machine favours none."""
    order = range(len(steps))
    results = {index: steps[index]() for index in (reversed(order) if number % 2 else order)}
    return [results[index] for index in order]


def cold(checkout, runs):
    with Sampler() as theirs:
        bare = checkout.bare_configure() + checkout.bare()
    (checkout.folder / COLD_SECONDS).write_text(str(bare))
    with Sampler() as ours:
        seconds, report = checkout.rebuild()
    print(report["output"].partition("\n{")[0], file=sys.stderr)
    yield Row("cold build", [bare], [seconds], 1)
    case = f"peak memory in it, against {theirs.peak_bytes / 1e9:.1f} GB"
    yield Limit(case, ours.peak_bytes / theirs.peak_bytes, "times", 1.5)


def idle(checkout, runs):
    checkout.bare(), checkout.rebuild()

    def ours(command):
        seconds, report = command()
        assert report["up_to_date"]
        return seconds

    steps = checkout.bare, lambda: ours(checkout.rebuild), lambda: ours(checkout.draft)
    bare, rebuilt, tried = zip(*(in_turn(n, *steps) for n in range(3 * runs)), strict=True)
    yield Row("rebuild: nothing to do", bare, rebuilt, 25)
    yield Row("try: nothing to do", bare, tried, 25)


def error(checkout, runs):
    def failing(run):
        checkout.edit(SKINNY, f"typo_{checkout.edit(SKINNY)[2:8]}")
        start = time.perf_counter()
        return run(until="error: use of undeclared identifier"), time.perf_counter() - start

    def ours(until):
        return checkout.draft(until=until)[0]

    samples = [in_turn(n, lambda: failing(checkout.bare), lambda: failing(ours)) for n in range(runs)]
    checkout.git("checkout", SKINNY)
    shown, ended = ([[side[moment] for side in sides] for sides in samples] for moment in (0, 1))
    yield Row("try: until a compile error is on screen", *zip(*shown, strict=True), 6)
    yield Row("try: until that command has ended", *zip(*ended, strict=True), None)


def back(checkout, runs):
    def original():
        checkout.git("checkout", SKINNY)

    other = checkout.edit(SKINNY)
    checkout.bare(), checkout.rebuild()

    def ours():
        seconds, report = checkout.rebuild()
        assert not report["up_to_date"] and not report["linked"]
        return seconds

    samples = []
    for number in range(2 * runs + 1):
        checkout.edit(SKINNY, other) if number % 2 else original()
        samples.append(in_turn(number // 2, checkout.bare, ours))
    yield Row("back to an earlier version", *zip(*samples, strict=True), 5)


def audit(checkout, runs):
    """Of the build that the cases before it left."""
    checkout.rebuild()
    yield _audited(checkout, "default settings")


def audit_exact(checkout, runs):
    checkout.edit(SKINNY)
    build = checkout.rebuild("--accelerate", "exact")[1]["build"]
    methods = {unit["source"]: unit["method"] for unit in checkout.ask("show", build)["compiles"]}
    assert methods[SKINNY] == "exact", methods
    yield _audited(checkout, "exact")


def _audited(checkout, how):
    found = checkout.ask("audit")
    case = f"audit, {how}: {found['functions']} host functions, {found['kernels']} kernels"
    return Limit(case, len(found["differences"] + found["unproven"]), "differ", 0)

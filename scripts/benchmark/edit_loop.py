"""The edit loop, whole command against whole command. Each case yields rows of samples."""

import sys

from checkout import ATTENTION, SKINNY, timed
from table import Row

COLD_SECONDS = "cold-seconds"
KERNELS = ("--accelerate", "kernels")


def in_turn(number, *steps):
    """Runs the steps, each round in the other order, so that a drifting machine favours none."""
    order = range(len(steps))
    results = {index: steps[index]() for index in (reversed(order) if number % 2 else order)}
    return [results[index] for index in order]


def compiling(checkout, source, *options):
    """The seconds of a rebuild that must compile exactly that source, after an edit of its own."""
    checkout.edit(source)
    seconds, report = checkout.rebuild(*options)
    assert report["compiled"] == [source] and "compiled plainly" not in report["output"], report["output"]
    print(report["output"].partition("\n{")[0], file=sys.stderr)
    return seconds


def bare_compiling(checkout, source):
    checkout.edit(source)
    return checkout.bare()


def cold(checkout, runs):
    bare = checkout.bare_configure() + checkout.bare()
    (checkout.folder / COLD_SECONDS).write_text(str(bare))
    seconds, report = checkout.rebuild()
    assert len(report["compiled"]) == 3
    print(report["output"].partition("\n{")[0], file=sys.stderr)
    yield Row("cold build, exact", [bare], [seconds], 0.9)


def idle(checkout, runs):
    checkout.bare(), checkout.rebuild()

    def ours():
        seconds, report = checkout.rebuild()
        assert report["up_to_date"]
        return seconds

    yield Row(
        "nothing to do", *zip(*(in_turn(n, checkout.bare, ours) for n in range(3 * runs)), strict=True), 15
    )


def skinny(checkout, runs):
    # The first build in this mode makes every group of kernels; the case is the edit after it.
    compiling(checkout, SKINNY, *KERNELS)
    steps = (
        lambda: bare_compiling(checkout, SKINNY),
        lambda: compiling(checkout, SKINNY),
        lambda: compiling(checkout, SKINNY, *KERNELS),
    )
    bare, exact, kernels = zip(*(in_turn(n, *steps) for n in range(runs)), strict=True)
    yield Row("one-line edit of skinny_gemms.cu, exact", bare, exact, 3)
    yield Row("one-line edit of skinny_gemms.cu, kernels", bare, kernels, 6)


def error(checkout, runs):
    def failing(run):
        checkout.edit(SKINNY, f"typo_{checkout.edit(SKINNY)[2:8]}")
        return run(until="error: use of undeclared identifier")

    steps = (lambda: failing(checkout.bare), lambda: failing(checkout.rebuild)[0])
    samples = [in_turn(n, *steps) for n in range(runs)]
    checkout.git("checkout", SKINNY)
    yield Row("until a compile error is on screen", *zip(*samples, strict=True), 6)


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


def attention(checkout, runs):
    """One bare run: it takes as long as a cold build."""
    bare = bare_compiling(checkout, ATTENTION)
    first = compiling(checkout, ATTENTION, *KERNELS)
    ours = [compiling(checkout, ATTENTION, *KERNELS) for _ in range(runs)]
    yield Row("edit of attention.cu's reduce kernel, kernels", [bare], ours, 10)
    yield Row("the first such edit, which makes every group", [bare], [first], None)


def audit(checkout, runs):
    """Of the build that the cases before it left. scripts/check-vllm --audit does so for `exact`."""
    checkout.rebuild(*KERNELS)
    print(timed(checkout.command("audit"), env=checkout.env)[1].splitlines()[-1])
    yield from ()

"""What past builds say about the time and the memory that the next will take."""

from collections.abc import Iterable
from typing import NamedTuple

from buildkit.model.record import Record


class Costs(NamedTuple):
    # Per source, its last real compile.
    seconds: dict[str, float] = {}  # noqa: RUF012
    peak_bytes: int = 0
    configure: float | None = None
    # hipify, link and probe.
    overhead: float = 0


def learn(records: Iterable[Record], targets: list[str]) -> Costs:
    """The costs of these targets, from records that come newest first."""
    seconds: dict[str, float] = {}
    peaks: dict[str, int] = {}
    configure, overhead = None, 0.0
    for record in records:
        for name, target in record.targets.items():
            compiles = target.evidence.compiles
            peaks.setdefault(name, max((unit.peak_bytes for unit in compiles), default=0))
            seconds = {unit.source: unit.seconds for unit in compiles if unit.seconds} | seconds
        configures = (step.seconds for step in record.timeline if step.label == "configure")
        others = (step.seconds for step in record.timeline if step.label not in ("configure", "compile"))
        configure = configure or next(configures, None)
        overhead = overhead or sum(others)
    # A target that was never built may need far more than those that were.
    known = [peaks.get(name, 0) for name in targets]
    return Costs(seconds, max(known) if known and all(known) else 0, configure, overhead)

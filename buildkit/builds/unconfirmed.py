"""How commands say that a build's accelerated objects are unconfirmed, or known to differ."""

from collections.abc import Sequence

from buildkit.base.errors import Failure, some
from buildkit.model.record import Record

PLAIN_REBUILD = (
    "Run `buildkit rebuild`, which now compiles that source plainly. Please report the difference."
)


def remark(build: int, sources: Sequence[str]) -> str:
    return f"build {build} is unconfirmed: no plain compile has checked the accelerated {some(sources)}"


def differs(record: Record, sources: Sequence[str]) -> str:
    return f"build {record.id} is known to differ from a plain compile, in {some(sources)}"


def failure(record: Record, differing: Sequence[str]) -> Failure | None:
    return Failure("audit", differs(record, differing), PLAIN_REBUILD) if differing else None

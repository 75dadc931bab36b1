"""How commands say that a build's accelerated objects are unconfirmed, or known to differ."""

from collections.abc import Iterable

from buildkit.base.errors import Failure, some
from buildkit.model.record import Record, Target
from buildkit.session import Session
from buildkit.verify.built import PLAIN_REBUILD, differs


def report(session: Session, targets: Iterable[Target]) -> dict[str, list[str]]:
    return session.confirmations.standing(targets)._asdict()


def unconfirmed(build: int, sources: list[str]) -> str:
    return f"build {build} is unconfirmed: no plain compile has checked the accelerated {some(sources)}"


def failure(record: Record, differing: list[str]) -> Failure | None:
    return Failure("audit", differs(record, differing), PLAIN_REBUILD) if differing else None


def warn_if_differing(session: Session, record: Record) -> None:
    if differing := session.confirmations.standing(record.targets.values()).differing:
        session.events.warn(differs(record, differing))

"""The reports of `history` and `show`, and the words in which commands say what is amiss with a build."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from buildkit.base.errors import Failure, some
from buildkit.model.gate import Run
from buildkit.model.record import Evidence, Record, Target, TimelineStep
from buildkit.model.replay import Replay
from buildkit.session import Session
from buildkit.store.builds import EVENTS, LOG, PATCH

PLAIN_REBUILD = (
    "Run `buildkit rebuild`, which now compiles that source plainly. Please report the difference."
)


class _FromRecord(Struct, frozen=True):
    id: int
    created: float
    seconds: float
    preset: str
    archs: list[str]
    accelerate: str
    python: str
    head: str | None
    baseline: str | None
    changed: list[str]
    built: list[str]
    stale: list[str]
    values: dict[str, str]


class BuildSummary(_FromRecord, frozen=True):
    names: list[str]
    pinned: bool
    replay: Replay | None
    targets: list[str]


class HistoryReport(Struct, frozen=True):
    builds: list[BuildSummary]
    warnings: list[str]


class StoredFile(Struct, frozen=True):
    sha256: str
    size: int
    stored: Path


class TargetDetails(Evidence, frozen=True, kw_only=True):
    compiled: list[str]
    cached: list[str]
    unconfirmed: list[str]
    differing: list[str]
    sha256: str | None
    libraries: list[str]
    files: dict[str, StoredFile]


class ShowReport(_FromRecord, frozen=True):
    build: int
    names: list[str]
    pinned: bool
    replay: Replay | None
    targets: dict[str, TargetDetails]
    unconfirmed: list[str]
    differing: list[str]
    # Each with its SHA-256, unless it is deleted.
    package_files: dict[str, str | None]
    runs: list[Run]
    timeline: list[TimelineStep]
    patch: Path | None
    log: Path | None
    events: Path | None


def history(session: Session) -> HistoryReport:
    names = session.store.names()
    builds = [
        BuildSummary(**_common(session, record, names), targets=list(record.targets))
        for record in session.store.records
    ]
    for path in sorted(session.store.damaged):
        session.events.warn(f"{path} is damaged")
    return HistoryReport(builds, session.events.texts("warning"))


def show(session: Session, record: Record) -> ShowReport:
    store, standing = session.store, session.confirmations.standing(record.targets.values())
    attached = {name: store.build_folder(record.id) / name for name in (PATCH, LOG, EVENTS)}
    attached = {name: path for name, path in attached.items() if path.exists()}
    edited = {path: each.file.sha256 if each.file else None for path, each in record.package_changes.items()}
    return ShowReport(
        **_common(session, record, store.names()),
        build=record.id,
        targets={name: _details(session, target) for name, target in record.targets.items()},
        unconfirmed=standing.unconfirmed,
        differing=standing.differing,
        package_files=edited,
        runs=store.runs(record.id),
        timeline=record.timeline,
        patch=attached.get(PATCH),
        log=attached.get(LOG),
        events=attached.get(EVENTS),
    )


def _common(session: Session, record: Record, names: dict[str, int]) -> dict[str, Any]:
    return {
        **{field: getattr(record, field) for field in _FromRecord.__struct_fields__},
        "names": [name for name, build in names.items() if build == record.id],
        "replay": session.store.verdict(record),
        "pinned": session.site.has_pinned(session.store.id, record),
    }


def _details(session: Session, target: Target) -> TargetDetails:
    standing, stored = session.confirmations.standing([target]), session.store.objects.path
    files = {path: StoredFile(it.sha256, it.size, stored(it.sha256)) for path, it in target.files.items()}
    return TargetDetails(
        **msgspec.structs.asdict(target.evidence),
        compiled=target.evidence.sources("compiled"),
        cached=target.evidence.sources("cached"),
        unconfirmed=standing.unconfirmed,
        differing=standing.differing,
        sha256=target.sha256,
        libraries=target.libraries,
        files=files,
    )


def found_wrong(session: Session, record: Record) -> str:
    """The warning that a replay has found this build's code wrong; empty if none has."""
    verdict = session.store.verdict(record)
    if not (verdict and verdict.is_wrong):
        return ""
    against = f"a replay against build {verdict.a}"
    return f"{against} found the code of build {record.id} not right: {verdict.summary}"


def lost_failure(record: Record, path: str) -> Failure:
    message = f"the stored {path} of build {record.id} is damaged or gone"
    return Failure("damaged", message, "Check out its sources, and run `buildkit rebuild`.")


def unconfirmed_remark(build: int, sources: Sequence[str]) -> str:
    return f"build {build} is unconfirmed: no plain compile has checked the accelerated {some(sources)}"


def differing_remark(record: Record, sources: Sequence[str]) -> str:
    return f"build {record.id} is known to differ from a plain compile, in {some(sources)}"


def differing_failure(record: Record, differing: Sequence[str]) -> Failure | None:
    return Failure("audit", differing_remark(record, differing), PLAIN_REBUILD) if differing else None

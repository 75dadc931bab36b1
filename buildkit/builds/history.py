"""The stored builds, as reports."""

from typing import Any

import msgspec

from buildkit.builds import unconfirmed
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.store.builds import EVENTS, LOG, PATCH
from buildkit.verify import run


def history(session: Session) -> dict[str, Any]:
    names = session.store.names()
    builds = [
        _summary(session, record, names) | {"targets": list(record.targets)}
        for record in session.store.records
    ]
    for path in sorted(session.store.damaged):
        session.events.warn(f"{path} is damaged")
    return {"ok": True, "builds": builds, "warnings": session.events.texts("warning")}


def show(session: Session, record: Record) -> dict[str, Any]:
    store = session.store
    targets = {
        name: {
            **msgspec.to_builtins(target.evidence),
            "compiled": target.evidence.sources("compiled"),
            "cached": target.evidence.sources("cached"),
            **unconfirmed.report(session, [target]),
            "sha256": target.files[target.main].sha256,
            "libraries": target.libraries,
            "files": {
                path: {
                    "sha256": file.sha256,
                    "size": file.size,
                    "stored": str(store.objects.path(file.sha256)),
                }
                for path, file in target.files.items()
            },
        }
        for name, target in record.targets.items()
    }
    attached = {
        key: store.build_folder(record.id) / name
        for key, name in (("patch", PATCH), ("log", LOG), ("events", EVENTS))
    }
    return {
        "ok": True,
        "build": record.id,
        **_summary(session, record, store.names()),
        "targets": targets,
        **unconfirmed.report(session, record.targets.values()),
        "package_files": {
            path: change.file and change.file.sha256 for path, change in record.package_changes.items()
        },
        "runs": run.stored_runs(store, record.id),
        "timeline": msgspec.to_builtins(record.timeline),
        **{key: str(path) if path.exists() else None for key, path in attached.items()},
    }


def _summary(session: Session, record: Record, names: dict[str, int]) -> dict[str, Any]:
    fields = (
        "id",
        "created",
        "seconds",
        "preset",
        "archs",
        "accelerate",
        "python",
        "head",
        "baseline",
        "changed",
        "built",
        "stale",
    )
    return {
        **{field: getattr(record, field) for field in fields},
        "names": [name for name, build in names.items() if build == record.id],
        "pinned": session.site.has_pinned(session.store.id, record),
    }

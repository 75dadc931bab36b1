"""Configures a project that was never built, in a folder of its own, to see whether buildkit can take it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from buildkit.backends.api import BuildContext, DownloadFailed, LeftOut
from buildkit.backends.choose import backend_for
from buildkit.base import files
from buildkit.base.errors import some
from buildkit.base.events import Events
from buildkit.model.doctor_check import Check
from buildkit.model.project import WorkDir
from buildkit.project import remarks
from buildkit.project.fingerprints import Fingerprints
from buildkit.session import Session
from buildkit.source.overlay import Overlay


def project(session: Session) -> Iterator[Check]:
    real, quiet = session.project, Events()
    for warning in remarks.unfilled(real):
        yield Check("project", "warning", warning)
    lists = real.checkout / real.subfolder / real.config.source_dir / "CMakeLists.txt"
    # A configure that downloads can take many minutes.
    if session.store.ids() or (lists.exists() and "FetchContent" in files.read_text(lists)):
        return
    with tempfile.TemporaryDirectory(dir=real.work.cache.parent, prefix="doctor-") as folder:
        trial = msgspec.structs.replace(real, work=WorkDir(Path(folder), real.work.cache))
        snapshot = Overlay(trial.work).sync(trial.checkout, session.scan().snapshot, quiet)
        fingerprints = Fingerprints(trial, snapshot, session.digests)
        backend = backend_for(BuildContext(trial, fingerprints, session.digests, quiet))
        try:
            backend.configure()
        except (DownloadFailed, LeftOut) as error:
            yield Check("project", "warning", f"not tried to the end: {error.message}", error.hint)
            return
        for name in trial.config.targets or backend.default_targets():
            backend.compiles(name)
        yield Check(
            "project", "ok", f"{trial.backend}, with the targets {some(sorted(backend.targets()), 8)}"
        )
    yield from (Check("project", "warning", warning) for warning in quiet.texts("warning"))

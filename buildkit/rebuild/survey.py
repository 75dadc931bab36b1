"""Learns what a project that was never built would build, in a folder of its own. It compiles nothing."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from buildkit.backends.api import BuildContext
from buildkit.backends.choose import backend_for
from buildkit.base import files
from buildkit.base.events import Events
from buildkit.model.project import Project, WorkDir
from buildkit.project.fingerprints import Fingerprints
from buildkit.session import Session
from buildkit.source.overlay import Overlay


class Survey(NamedTuple):
    targets: list[str]
    # Those that a rebuild would build, each with its sources.
    to_build: dict[str, list[str]]
    warnings: list[str]


def may_download(project: Project) -> bool:
    """Whether a configure may take many minutes."""
    lists = project.checkout / project.subfolder / project.config.source_dir / "CMakeLists.txt"
    uses_cmake = project.backend in ("cmake", "scikit-build-core")
    return uses_cmake and lists.exists() and "FetchContent" in files.read_text(lists)


def survey(session: Session, named: list[str]) -> Survey:
    real, quiet = session.project, Events()
    with tempfile.TemporaryDirectory() as folder:
        trial = msgspec.structs.replace(real, work=WorkDir(Path(folder), real.work.cache))
        snapshot = Overlay(trial.work).sync(trial.checkout, session.scan().snapshot, quiet)
        fingerprints = Fingerprints(trial, snapshot, session.digests)
        backend = backend_for(BuildContext(trial, fingerprints, session.digests, quiet, is_survey=True))
        backend.configure()
        known = backend.targets()
        only = list(known)[:1] if len(set(known.values())) == 1 else []
        names = named or trial.config.targets or backend.default_targets() or only
        if trial.makes_wheel:  # Its wheel may have more than a survey finds.
            names = [name for name in names if name in known]
        return Survey(
            sorted(known), {name: list(backend.compiles(name)) for name in names}, quiet.texts("warning")
        )

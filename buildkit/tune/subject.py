"""One side of a replay: the libraries of a stored build, or of a draft."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests
from buildkit.base.errors import Failure
from buildkit.model.record import Record, Target
from buildkit.model.replay import name_of
from buildkit.rebuild.check import Checked
from buildkit.rebuild.drafting import Draft
from buildkit.session import Session


class Extension(NamedTuple):
    libraries: list[str]
    ops: list[str]


class Subject(NamedTuple):
    # None for a draft.
    build: int | None
    targets: dict[str, Extension]
    # Both by path in the package.
    files: dict[str, Path]
    digests: dict[str, str]

    @property
    def name(self) -> str:
        return name_of(self.build)

    @property
    def libraries(self) -> list[str]:
        return [path for target in self.targets.values() for path in target.libraries]

    @property
    def ops(self) -> set[str]:
        return {op for target in self.targets.values() for op in target.ops}


def of_build(session: Session, record: Record) -> Subject:
    objects, outputs = session.store.objects, record.outputs()
    for path, file in outputs.items():
        if not objects.holds(file):
            message = f"the stored {path} of build {record.id} is damaged or gone"
            raise Failure("damaged", message, "Check out its sources, and run `buildkit rebuild`.")
    files = {path: objects.path(file.sha256) for path, file in outputs.items()}
    return Subject(record.id, _extensions(record.targets), files, {p: f.digest for p, f in outputs.items()})


def of_draft(draft: Draft) -> Subject:
    known = {path: digests.of_file(file) for path, file in draft.outputs.items()}
    return Subject(None, _extensions(draft.targets()), draft.outputs, known)


def _extensions(targets: Mapping[str, Target | Checked]) -> dict[str, Extension]:
    return {name: Extension(each.libraries, each.evidence.ops) for name, each in targets.items()}

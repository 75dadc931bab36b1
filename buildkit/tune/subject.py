"""One side of a replay: the libraries of a stored build, or of a draft."""

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests
from buildkit.base.errors import Failure
from buildkit.binary.host import HostCode
from buildkit.builds import history
from buildkit.model.inputs import Digested
from buildkit.model.record import Record, Target
from buildkit.model.replay import name_of
from buildkit.rebuild import storage
from buildkit.rebuild.check import Checked
from buildkit.rebuild.pipeline import Draft
from buildkit.session import Session
from buildkit.shim.receipt import Part
from buildkit.store.builds import PATCH
from buildkit.store.objects import is_outside


class Place(NamedTuple):
    """A run of changed lines."""

    line: int
    # How far it moves the lines below it, together with the places above it.
    shift: int
    lines: list[str]

    def is_in_one_function(self) -> bool:
        # A line that is not indented may start another function.
        is_one_line = all(sum(line.startswith(sign) for line in self.lines) <= 1 for sign in "+-")
        return is_one_line or not any(line[1:2].strip() for line in self.lines)


class Subject(NamedTuple):
    # None for a draft.
    build: int | None
    targets: Mapping[str, Target | Checked]
    # Both by path in the package.
    files: dict[str, Path]
    digests: dict[str, str]
    # The package's other files that differ from the baseline, each with its digest; and the targets' inputs.
    package: dict[str, str | None]
    read: Digested
    # Given a folder to write in, returns a commit and the patch that makes the sources of it.
    sources: Callable[[Path], tuple[str, Path] | None]
    # By target, the ops that it registers.
    registered: dict[str, list[str]]
    # All that an install would change, by path. The commit that this is against, and a digest of all Python files.
    installs: dict[str, Path | None]
    baseline: str | None
    package_digest: str
    # Of a draft: each object that lacks some kernel instances.
    parts: Sequence[Part] = ()
    # Where its sources differ from A's, if that was found ahead, while they were at hand.
    places: list[Place] | None = None
    # Likewise, while cores were free: the host's code of its new libraries, by `host.digest`.
    hosts: Mapping[str, HostCode] = {}

    @property
    def name(self) -> str:
        return name_of(self.build)

    @property
    def libraries(self) -> list[str]:
        return [path for target in self.targets.values() for path in target.libraries]

    @property
    def ops(self) -> set[str]:
        return {op for ops in self.registered.values() for op in ops}

    @property
    def left_out(self) -> set[str]:
        return {symbol for part in self.parts for symbol in part.left_out}

    def targets_with(self, ops: set[str]) -> list[str]:
        return sorted(name for name, registered in self.registered.items() if ops.intersection(registered))


def of_build(session: Session, record: Record) -> Subject:
    objects, outputs = session.store.objects, record.outputs()
    for path, file in record.installs().items():
        if file and not objects.holds(file):
            raise history.lost_failure(record, path)
    commit, patch = record.baseline or record.head, session.store.build_folder(record.id) / PATCH
    return Subject(
        build=record.id,
        targets=record.targets,
        files={path: objects.path(file.sha256) for path, file in outputs.items()},
        digests={path: file.digest for path, file in outputs.items()},
        package={
            path: each.file.digest if each.file else None for path, each in record.package_changes.items()
        },
        read=_inputs(session, record.targets),
        sources=lambda _: (commit, patch) if commit and os.access(patch, os.R_OK) else None,
        registered={name: target.evidence.ops for name, target in record.targets.items()},
        installs={
            path: objects.path(file.sha256) if file else None for path, file in record.installs().items()
        },
        baseline=record.baseline,
        package_digest=record.package_digest,
    )


def of_draft(session: Session, draft: Draft, baseline: Record, folder: Path) -> Subject:
    """A draft, with its edited files copied to `folder`. It is taken to register the baseline's ops."""
    plan, read = draft.plan, _inputs(session, draft.stored)
    for checked in draft.built.values():
        inputs = checked.built.inputs.digests
        read |= {each: digest for each, digest in inputs.items() if not is_outside(each)}

    def sources(folder: Path) -> tuple[str, Path] | None:
        with contextlib.suppress(Failure):
            patch = storage.source_patch(session, plan, read)
            if patch and plan.baseline:
                (folder / PATCH).write_bytes(patch.content)
                return plan.baseline.commit, folder / PATCH
        return None

    targets = draft.targets()
    installs: dict[str, Path | None] = dict(draft.outputs)
    for number, (path, file) in enumerate(draft.package_files.items()):
        installs[path] = Path(shutil.copy(file, folder / f"edited-{number}")) if file else None
    return Subject(
        build=None,
        targets=targets,
        files=draft.outputs,
        digests={path: digests.of_file(file) for path, file in draft.outputs.items()},
        package={path: digest for path, (digest, _) in plan.package.changes.items()},
        read=read,
        sources=sources,
        registered={name: baseline.targets.get(name, each).evidence.ops for name, each in targets.items()},
        installs=installs,
        baseline=plan.package.baseline,
        package_digest=plan.package.digest,
        parts=draft.parts(),
    )


def no_sources(_: Path) -> None:
    """The `sources` of a draft that is sent to another process, as a closure cannot be."""


def _inputs(session: Session, targets: Mapping[str, Target]) -> Digested:
    lists = filter(None, (session.store.objects.inputs(target.inputs) for target in targets.values()))
    return {each: digest for found in lists for each, digest in found.digests.items()}

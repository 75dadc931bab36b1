"""What differs between two stored builds: their sources, their settings and their kernels."""

import tempfile
from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct

from buildkit.base.errors import Failure
from buildkit.builds import kernels
from buildkit.model import inputs
from buildkit.model.inputs import Digested, FileContent, Setting, Variable
from buildkit.model.kernel import ChangedKernel
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.source import git
from buildkit.store.builds import PATCH

Key = TypeVar("Key")


class SettingChange(Struct, frozen=True):
    """A setting that differs. Of most only a digest is stored, and then both values are None."""

    name: str
    a: str | None
    b: str | None


class DiffReport(Struct, frozen=True):
    a: int
    b: int
    # Those of the checkout that either build read or installed, and that differ; and those outside it.
    files: list[str]
    outside: list[str]
    # None if git cannot give it.
    patch: str | None
    settings: list[SettingChange]
    kernels: list[ChangedKernel]


def between(session: Session, a: Record, b: Record) -> tuple[DiffReport, list[kernels.KernelRow]]:
    differing = _differing(_inputs(session, a), _inputs(session, b))
    paths = [each for each in differing if isinstance(each, FileContent)]
    package = _differing(a.package_changes, b.package_changes)
    before, after = _shown(a), _shown(b)
    known = _differing(before, after)
    unknown = (inputs.in_words(each) for each in differing if isinstance(each, Setting | Variable))
    names = known + [name for name in unknown if name.removeprefix("cache variable ") not in known]
    rows: list[kernels.KernelRow] = []
    try:
        _, rows = kernels.listing(session, b, a)
    except Failure as error:
        session.events.warn(error.message)
    report = DiffReport(
        a.id,
        b.id,
        files=sorted({*inputs.checkout_files(paths), *map(session.project.in_checkout, package)}),
        outside=sorted(each.path for each in paths if not inputs.is_in_checkout(each)),
        patch=_patch(session, a, b),
        settings=[SettingChange(name, before.get(name), after.get(name)) for name in dict.fromkeys(names)],
        kernels=kernels.as_changed(rows),
    )
    return report, rows


def _differing(before: Mapping[Key, object], after: Mapping[Key, object]) -> list[Key]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def _inputs(session: Session, record: Record) -> Digested:
    parts = (part for target in record.targets.values() for part in (target.inputs, target.outside))
    lists = filter(None, map(session.store.objects.inputs, parts))
    return {each: digest for found in lists for each, digest in found.digests.items()}


def _shown(record: Record) -> dict[str, str]:
    own = {"preset": record.preset, "arch": " ".join(record.archs), "accelerate": record.accelerate}
    variables = {f"${name}": text for name, text in record.variables.items()}
    return own | {"python": record.python} | record.values | variables


def _patch(session: Session, a: Record, b: Record) -> str | None:
    folder = session.store.build_folder
    versions = [(each.baseline or each.head or "", folder(each.id) / PATCH) for each in (a, b)]
    if not all(commit and patch.exists() for commit, patch in versions):
        return None
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return git.open_repository(session.project.checkout, session.digests).between(versions, scratch)
    except git.Unusable as reason:
        session.events.warn(f"git cannot show the sources: {reason}")
        return None

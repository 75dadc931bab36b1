"""The kernels of stored builds, read from their binaries."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from buildkit.base.errors import Failure, UsageError
from buildkit.binary import device, kernels
from buildkit.binary.names import demangle
from buildkit.install.site import Site
from buildkit.model.kernel import ChangedKernel, Figures, Kernel
from buildkit.model.record import Record, Target
from buildkit.session import Session
from buildkit.store.builds import Store


class KernelRow(NamedTuple):
    target: str
    # Demangled.
    name: str
    change: kernels.KernelChange


class KernelListing(NamedTuple):
    total: int
    rows: list[KernelRow]


class ListedKernel(Figures, frozen=True):
    target: str
    arch: str
    name: str
    symbol: str


class KernelsReport(Struct, frozen=True, omit_defaults=True):
    """It has `kernels`, or else the other two."""

    build: int
    total: int
    kernels: list[ListedKernel] | None = None
    since: int | None = None
    changes: list[ChangedKernel] | None = None


def listing(session: Session, record: Record, before: Record | None) -> KernelListing:
    """All of its kernels, or those that differ from an earlier build's."""
    changes, total = {}, 0
    for target in dict.fromkeys([*record.targets, *(before.targets if before else ())]):
        found = of_target(session, record, target)
        changes[target] = kernels.diff(of_target(session, before, target) if before else [], found)
        total += len(found)
    return KernelListing(total, rows_of(changes))


def rows_of(by_target: Mapping[str, list[kernels.KernelChange]]) -> list[KernelRow]:
    changes = [(target, change) for target, found in by_target.items() for change in found]
    names = demangle(change.kernel.name for _, change in changes)
    rows = [KernelRow(target, name, change) for (target, change), name in zip(changes, names, strict=True)]
    return sorted(rows, key=lambda row: (row.target, row.change.kernel.arch, row.name))


def as_changed(rows: list[KernelRow]) -> list[ChangedKernel]:
    return [
        ChangedKernel(
            target, each.kernel.arch, name, each.kernel.name, _figures(each.before), _figures(each.after)
        )
        for target, name, each in rows
    ]


def report(record: Record, before: Record | None, total: int, rows: list[KernelRow]) -> KernelsReport:
    if before:
        return KernelsReport(record.id, total, since=before.id, changes=as_changed(rows))
    listed = [
        ListedKernel(
            **msgspec.structs.asdict(figures),
            target=target,
            arch=each.kernel.arch,
            name=name,
            symbol=each.kernel.name,
        )
        for target, name, each in rows
        if (figures := _figures(each.after))
    ]
    return KernelsReport(record.id, total, listed)


def _figures(kernel: Kernel | None) -> Figures | None:
    return msgspec.convert(kernel, Figures, from_attributes=True) if kernel else None


def choose(session: Session, word: str | None) -> Record:
    """The named build, or else the pinned one."""
    if record := session.store.find(word) if word else session.pinned():
        return record
    raise UsageError("unknown-build", "no build is pinned", "Name one from `buildkit history`, or rebuild.")


def of_target(session: Session, record: Record, name: str) -> list[Kernel]:
    found: list[Kernel] = []
    for library in record.targets[name].libraries if name in record.targets else ():
        path = binary_of(session.site, session.store, record.targets[name], library)
        if path is None:
            message = f"the stored {library} of build {record.id} is damaged or gone"
            raise Failure("damaged", message, "Check out its sources, and run `buildkit rebuild`.")
        code = device.read(path)
        if code.unreadable:
            message = f"the kernels in {library} cannot be read: {code.unreadable}"
            raise Failure("unreadable", message, "Use the vendor's own tools on it.")
        found += code.kernels
    return found


def changed(session: Session, record: Record, names: Iterable[str], before: Record | None) -> list[str]:
    """The mangled names of the kernels that a build changed.

    That is against `before`, or else the last build with another binary: one that was pinned here, or
    an older one. In a first build, all are new.
    """
    pin, store = session.site.pin, session.store
    history = [store.record(build) for build in reversed(pin.history)] if pin else []
    earlier = (
        [before]
        if before
        else [*filter(None, history), *(each for each in store.records if each.id < record.id)]
    )
    found: list[str] = []
    for name in names:
        files = record.targets[name].files
        others = (each for each in earlier if name in each.targets)
        other = next((each for each in others if before or each.targets[name].files != files), None)
        changes = kernels.diff(
            of_target(session, other, name) if other else (), of_target(session, record, name)
        )
        found += (change.after.name for change in changes if change.after)
    return found


def binary_of(site: Site, store: Store, target: Target, library: str) -> Path | None:
    """A whole copy of a build's library: the installed one if it will do, as the store may be far away."""
    file = target.files[library]
    if site.digest(library) == file.digest:
        return site.project.installed_at(library)
    return store.objects.path(file.sha256) if store.objects.holds(file) else None

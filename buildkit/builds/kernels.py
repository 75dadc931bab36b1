"""The kernels of stored builds, read from their binaries, and their instructions from the vendor's disassembler."""

import difflib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from buildkit.base import elf, files, process
from buildkit.base.errors import Failure, UsageError
from buildkit.binary import device, kernels
from buildkit.binary.names import demangle
from buildkit.builds import history
from buildkit.install.site import Site
from buildkit.model.kernel import ChangedKernel, Figures, Kernel, Listing
from buildkit.model.project import Project
from buildkit.model.record import Record, Target
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.store.builds import Store

_MOST_KERNELS = 20
# Addresses, encodings and the numbers of labels shift with every edit, and would bury a diff.
_POSITIONS = re.compile(r"\s*//.*|/\*[0-9a-f]{4,}\*/|(?<=\.L_x)_\d+|(?<=\bL)\d+\b")


class Binaries(NamedTuple):
    """The files that hold a build's or a draft's device code."""

    name: str
    files: list[Path]


class KernelRow(NamedTuple):
    target: str
    # Demangled.
    name: str
    change: kernels.KernelChange


class ListedKernel(Figures, frozen=True):
    target: str
    arch: str
    name: str
    symbol: str


class KernelsReport(Struct, frozen=True, omit_defaults=True):
    """The report of `kernels`. It has `kernels`, or else `since` and `changes`."""

    build: int
    total: int
    kernels: list[ListedKernel] | None = None
    since: int | None = None
    changes: list[ChangedKernel] | None = None


def listing(session: Session, record: Record, before: Record | None) -> tuple[int, list[KernelRow]]:
    """How many kernels a build has; and all of them, or those that differ from an earlier build's."""
    changes, total = {}, 0
    for target in dict.fromkeys([*record.targets, *(before.targets if before else ())]):
        found = of_target(session, record, target)
        changes[target] = kernels.diff(of_target(session, before, target) if before else [], found)
        total += len(found)
    return total, rows_of(changes)


def rows_of(by_target: Mapping[str, list[kernels.KernelChange]]) -> list[KernelRow]:
    changes = [(target, change) for target, found in by_target.items() for change in found]
    names = demangle(change.kernel.name for _, change in changes)
    rows = [KernelRow(target, name, change) for (target, change), name in zip(changes, names, strict=True)]
    return sorted(rows, key=lambda row: (row.target, row.change.kernel.arch, row.name))


def as_changed(rows: list[KernelRow]) -> list[ChangedKernel]:
    changed = []
    for target, name, change in rows:
        before, after = _figures(change.before), _figures(change.after)
        changed.append(ChangedKernel(target, change.kernel.arch, name, change.kernel.name, before, after))
    return changed


def report(record: Record, before: Record | None, total: int, rows: list[KernelRow]) -> KernelsReport:
    if before:
        return KernelsReport(record.id, total, since=before.id, changes=as_changed(rows))
    listed = []
    for target, name, change in rows:
        if figures := _figures(change.after):
            arch, symbol, fields = change.kernel.arch, change.kernel.name, msgspec.structs.asdict(figures)
            listed.append(ListedKernel(**fields, target=target, arch=arch, name=name, symbol=symbol))
    return KernelsReport(record.id, total, listed)


def _figures(kernel: Kernel | None) -> Figures | None:
    return msgspec.convert(kernel, Figures, from_attributes=True) if kernel else None


def of_target(session: Session, record: Record, name: str) -> list[Kernel]:
    paths = binaries_of(session, record, [name]).files
    return [kernel for path in paths for kernel in read(session, path, name)]


def read(session: Session, path: Path, owner: str) -> Sequence[Kernel]:
    code = device.read(path, Cache(str(session.project.work.cache)))
    if code.unreadable:
        message = f"the kernels of {owner} cannot be read: {code.unreadable}"
        raise Failure("unreadable", message, "Use the vendor's own tools on it.")
    return code.kernels


def changed(session: Session, record: Record, names: Iterable[str], before: Record | None) -> list[str]:
    """The mangled names of the kernels that a build changed.

    That is against `before`, or else the last build with another binary: one that was pinned here, or
    an older one. In a first build, all are new.
    """
    pin, store = session.site.pin, session.store
    pinned = [store.record(build) for build in reversed(pin.history)] if pin else []
    older = (each for each in store.records if each.id < record.id)
    earlier = [before] if before else [*filter(None, pinned), *older]
    found: list[str] = []
    for name in names:
        files = record.targets[name].files
        others = (each for each in earlier if name in each.targets)
        other = next((each for each in others if before or each.targets[name].files != files), None)
        old = of_target(session, other, name) if other else []
        changes = kernels.diff(old, of_target(session, record, name))
        found += (change.after.name for change in changes if change.after)
    return found


def binary_of(site: Site, store: Store, target: Target, library: str) -> Path | None:
    """A whole copy of a build's library: the installed one if it will do, as the store may be far away."""
    file = target.files[library]
    if site.digest(library) == file.digest:
        return site.project.installed_at(library)
    return store.objects.path(file.sha256) if store.objects.holds(file) else None


def binaries_of(session: Session, record: Record, targets: Iterable[str]) -> Binaries:
    paths = []
    for target in (record.targets[name] for name in targets if name in record.targets):
        for library in target.libraries:
            path = binary_of(session.site, session.store, target, library)
            if path is None:
                raise history.lost_failure(record, library)
            paths.append(path)
    return Binaries(f"build {record.id}", paths)


def instructions_of(
    session: Session, now: Binaries, before: Binaries | None, rows: Sequence[KernelRow]
) -> list[Listing]:
    if len(rows) > _MOST_KERNELS:
        session.events.warn(
            f"instructions are shown for {_MOST_KERNELS} of {len(rows)} kernels: choose fewer"
        )
    rows = rows[:_MOST_KERNELS]
    listings = _disassembled(session, now, [row.change.after for row in rows])
    if before:
        old = _disassembled(session, before, [row.change.before for row in rows])
        pairs = zip(old, listings, strict=True)
        listings = [list(difflib.unified_diff(*pair, before.name, now.name, lineterm="")) for pair in pairs]
    texts = map("\n".join, listings)
    return [Listing(row.name, row.change.kernel.arch, text) for row, text in zip(rows, texts, strict=True)]


def _disassembled(session: Session, binaries: Binaries, wanted: Sequence[Kernel | None]) -> list[list[str]]:
    images = [(image.arch, bytes(image.data)) for path in binaries.files for image in device.images(path)]

    def lines(kernel: Kernel) -> list[str]:
        # Several sources may have an instance of one name, and then the first stands for them.
        mark = f"{kernel.name}\0" if kernel.arch.startswith("sm_") else f"{kernel.name}.kd\0"
        image = next(data for arch, data in images if arch == kernel.arch and mark.encode() in data)
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/code"
            files.write(path, image)
            text = _disassemble(session.project, kernel, path)
        return [" ".join(line.split()) for line in _POSITIONS.sub("", text).splitlines() if line.strip()]

    return [lines(kernel) if kernel else [] for kernel in wanted]


def _disassemble(project: Project, kernel: Kernel, path: str) -> str:
    if kernel.arch.startswith("sm_"):
        text = process.run([_tool(project, "nvdisasm"), "-c", path]).check("disassemble").stdout
        return text.partition(f".text.{kernel.name}:\n")[2].partition("//-----")[0]
    options = ["--no-show-raw-insn", "--no-leading-addr", "--symbolize-operands"]
    # By address: asked for a symbol, it stops at the first label that it has made up.
    symbol = next(each for each in elf.load(Path(path)).symbols() if each.name == kernel.name)
    options += ["-d", f"--start-address={symbol.address}", f"--stop-address={symbol.address + symbol.size}"]
    text = process.run([_tool(project, "llvm-objdump"), *options, path]).check("disassemble").stdout
    return text.partition(f"<{kernel.name}>:\n")[2]


def _tool(project: Project, name: str) -> str:
    """Finds a tool, beside the compiler if it can: that one knows the compiler's archs."""
    compiler, sdk = project.toolchain.compiler, project.toolchain.sdk
    folders = [os.path.dirname(form(compiler)) for form in (str, os.path.realpath)] if compiler else []
    folders += [f"{sdk}/bin", *glob.glob(f"{glob.escape(sdk)}/*/bin")] if sdk else []
    if found := shutil.which(name, path=os.pathsep.join([*folders, project.service_env.get("PATH", "")])):
        return found
    hint = "Install the SDK's part that has it."
    raise UsageError("missing-tool", f"{name} is not in the SDK or on PATH", hint)

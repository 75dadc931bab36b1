"""Checks what a backend built before it is stored: its archs, its `--set` values, and that it can be imported."""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.api import Backend, BuildContext, Built
from buildkit.base import elf, units
from buildkit.base.errors import Failure, UsageError
from buildkit.install import probe
from buildkit.model.inputs import FileContent
from buildkit.model.kernel import Kernel
from buildkit.model.record import Evidence
from buildkit.project import archs
from buildkit.rebuild.plan import Plan
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.source import constants


class Checked(NamedTuple):
    built: Built
    # Those of its files that are shared libraries, the target's own module first.
    libraries: list[str]
    evidence: Evidence
    kernels: list[Kernel]


class Checker(NamedTuple):
    context: BuildContext
    backend: Backend
    # None for a draft that will not be run.
    importer: probe.ImportCheck | None

    def check(self, outputs: Mapping[str, Built], neighbours: Mapping[str, Path]) -> dict[str, Checked]:
        """Checks each target. `neighbours` are the other files to be installed, which a library may load."""
        project, start, everything = self.context.project, time.time(), dict(neighbours)
        for each in outputs.values():
            everything |= each.files
        view = probe.make_view(project, everything, project.work.staging / ".view") if self.importer else None
        checked = {name: self._check_one(name, built, view) for name, built in outputs.items()}
        self.context.timeline.add("prove", "", start)
        return checked

    def require_archs(self, present: Collection[str], where: str) -> None:
        if missing := archs.lacking(self.context.project.archs, present):
            message = f"{', '.join(missing)} was asked for, but {where} only {', '.join(sorted(present))}"
            reason, hint = self.backend.why_no_code_for(missing)
            raise Failure("arch", f"{message}: {reason}" if reason else message, hint)

    def _check_one(self, name: str, built: Built, view: Path | None) -> Checked:
        events = self.context.events
        libraries = [path for path, file in built.files.items() if elf.is_library(file)]
        libraries.sort(key=lambda path: Path(path).name.partition(".")[0] != name)
        archs, unproven, kernels = self._device_code(name, built, libraries)
        shown = " ".join(archs) + (" (unproven)" if unproven else "")
        relinked = "" if built.linked else "  (not relinked)"
        for path in libraries:
            size = units.size(built.files[path].stat().st_size)
            events.say("link", f"{Path(path).name}  {size}  {shown}{relinked}".rstrip())
        if unproven:
            events.warn(f"the arch of {name} is unproven: {unproven}")
        schemas: dict[str, str] = {}
        if self.importer and view:
            for path in libraries:
                schemas |= self.importer.load(view, path, libraries)
            probe.require_ops(name, self.context.project.config.ops.get(name, []), sorted(schemas))
        evidence = Evidence(
            hipified=built.hipified,
            hipify_untouched=built.hipify_untouched,
            compiles=built.compiles,
            linked=built.linked,
            archs=archs,
            arch_unproven=unproven,
            ops=sorted(schemas),
            schemas=schemas,
        )
        return Checked(built, libraries, evidence, kernels)

    def _device_code(
        self, name: str, built: Built, libraries: list[str]
    ) -> tuple[list[str], str | None, list[Kernel]]:
        """A target's archs, why they are unproven if so, and its kernels. Unproven archs are the commands'."""
        from buildkit.binary import device  # A rebuild that finds a stored build has no use for it.

        commanded = sorted({arch for unit in built.compiles for arch in unit.archs})
        cache = Cache(str(self.context.project.work.cache))
        found = [device.read(built.files[path], cache) for path in libraries]
        unproven = next((code.unreadable for code in found if code.unreadable), None)
        archs = sorted({arch for code in found for arch in code.archs})
        if commanded and not (archs or unproven):
            unproven = "the binary has no section of device code that buildkit knows"
        if archs and not unproven:
            self.require_archs(archs, f"the binary of {name} holds")
        kernels = [kernel for code in found for kernel in code.kernels]
        return commanded if unproven else archs, unproven, kernels


@contextlib.contextmanager
def prepared(
    context: BuildContext, backend: Backend, names: list[str], *, load: bool = True
) -> Iterator[Checker]:
    """Gives a checker for targets that a configured backend is about to build."""
    project, ops = context.project, context.project.config.ops
    with_torch = bool(project.python.torch and (backend.uses_torch() or any(map(ops.get, names))))
    with probe.ImportCheck(project, context.events, with_torch=with_torch) as importer:
        checker = Checker(context, backend, importer if load else None)
        for name in names:
            if archs := {arch for each in backend.compiles(name).values() for arch in each}:
                checker.require_archs(archs, f"the compile commands of {name} have")
        if load and project.config.accelerate != "off":
            importer.warm_up()
        yield checker


def require_values_read(session: Session, plan: Plan, built: Iterable[Built] = ()) -> None:
    """Refuses a `--set` in a file that no target reads: the build would be labelled with what it is not."""
    if not plan.snapshot.replaced:
        return
    stored = (session.store.objects.inputs(target.inputs) for target in plan.stored_targets().values())
    lists = [*filter(None, stored), *(each.inputs for each in built)]
    for path in plan.snapshot.replaced:
        is_installed = path.endswith(".py") and session.project.path_from_checkout(path)
        if not is_installed and not any(FileContent(path) in inputs.digests for inputs in lists):
            hint = "Name the target that it belongs to, or the definition in another file: --set FILE:NAME=VALUE."
            raise UsageError("unused-constant", f"--set changed {path}, which no target reads", hint)


def require_values_installable(session: Session, plan: Plan) -> None:
    """Refuses a `--set` in a Python file if the service imports that from the checkout."""
    for path in plan.snapshot.replaced if session.project.editable else ():
        if path.endswith(".py"):
            message = f"--set changed {path}, which the editable install takes from the checkout"
            raise UsageError(
                "unused-constant", message, "Edit the file. `try` and a sweep on a recording can set it."
            )


def require_values_compiled(context: BuildContext, backend: Backend, built: Mapping[str, Built]) -> None:
    """Refuses a `--set` of a definition that the preprocessor passes over."""
    for value in constants.conditional(context.project, context.fingerprints.snapshot):
        readers = [
            (name, unit.source)
            for name, each in built.items()
            for number, unit in enumerate(each.compiles)
            if each.inputs.readers.get(FileContent(value.path), 0) >> number & 1
        ]
        if readers and not any(value.is_in(backend.preprocessed(*reader)) for reader in readers):
            where = f"{value.path}:{value.line}"
            message = f"--set {value.name} was not compiled: the preprocessor passes over {where}"
            hint = f"If the build gives {value.name} a value with -D, change that one."
            raise UsageError("unused-constant", message, hint)

"""The operator checklist on a device: finds the service's Python, then surveys or reproduces."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base.errors import UsageError, some
from buildkit.base.events import Events
from buildkit.model.project import Project
from buildkit.ops import bench, coverage, regressions, repro
from buildkit.ops.bench import Bench, Settings
from buildkit.ops.catalogue import Catalogue, Entry
from buildkit.ops.coverage import Coverage, NotRun
from buildkit.ops.regressions import Change
from buildkit.ops.workers import Service
from buildkit.project.resolve import Request, resolve


class Options(NamedTuple):
    """What the command line says about where and how to run operators."""

    config_file: Path | None
    python: str | None
    device: str
    imports: Sequence[str]
    catalogues: Sequence[Path]
    timeout: float
    settings: Settings

    @property
    def request(self) -> Request:
        return Request(self.config_file, {"python": self.python})


def find_project(options: Options, events: Events) -> Project | None:
    """None outside a checkout. With `--python`, also in one that cannot be resolved."""
    try:
        return resolve(options.request, need_toolchain=False)[0]
    except UsageError as error:
        if error.kind == "no-project" and not options.config_file:
            return None
        if not options.python or options.config_file or error.kind == "missing-python":
            raise
        events.warn(f"the checkout's settings are not used: {error.message}")
        return None


@contextlib.contextmanager
def opened(
    options: Options, project: Project | None, catalogue: Catalogue, events: Events
) -> Iterator[Bench]:
    imports = [os.path.abspath(name) if name.endswith(".so") else name for name in options.imports]
    if project:
        wanted = project.preset.device
        # Left to itself the probe would settle for the CPU, and a broken driver would look like a pass.
        device = options.device or (wanted.type if project.preset.sdk else "")
        imports = [*wanted.imports, *imports] if device.partition(":")[0] == wanted.type else imports
        service = Service(project.python.executable, project.service_env, imports, device, options.timeout)
    else:
        service = Service(_interpreter(options.python), None, imports, options.device, options.timeout)
    with bench.opened(service, options.settings, catalogue, events) as opened_bench:
        yield opened_bench


def _interpreter(given: str | None) -> str:
    given = given or os.environ.get("BUILDKIT_PYTHON")
    if found := shutil.which(os.path.expanduser(given or "python3")):
        return found
    if given:
        hint = "Give --python the interpreter that runs the service."
        raise UsageError("missing-python", f"the interpreter {given} does not exist or cannot be run", hint)
    return sys.executable


def survey(
    options: Options, words: Sequence[str], against: Path | None, events: Events
) -> tuple[Coverage, list[Change] | None]:
    catalogue = Catalogue(options.catalogues)
    entries = catalogue.select(words)
    old = regressions.read(against) if against else None
    project = find_project(options, events)
    promised = _promised(project)
    with opened(options, project, catalogue, events) as device:
        report = coverage.survey(device, entries, required={*promised, *words})
    for name in [] if words else sorted(promised - catalogue.entries.keys()):
        report.not_run.append(NotRun(name, catalogue.category(name), "the catalogue has no recipe for it"))
    if old is None:
        return report, None
    if old.machine and report.machine and old.machine.key != report.machine.key:
        events.warn(f"{against} was taken on {old.machine.device}, and this run on {report.machine.device}")
    elif old.sizes and not regressions.comparable(old, report):
        events.warn(f"{against} was taken with other sizes or another dtype")
    return report, regressions.changes(old, report, [entry.name for entry in entries] if words else None)


def _promised(project: Project | None) -> set[str]:
    """The operators that the config says must be registered."""
    targets = project.config.ops if project else {}
    return {
        name if "::" in name else f"{target}::{name}" for target, names in targets.items() for name in names
    }


def reproduce(options: Options, project: Project | None, word: str, events: Events) -> tuple[Coverage, str]:
    """Runs the operator now, so that the script holds what fails today."""
    catalogue = Catalogue(options.catalogues)
    entry = _only(catalogue.select([word]), word)
    with opened(options, project, catalogue, events) as device:
        report = coverage.survey(device, [entry], required=[entry.name])
        if not report.ops:
            message = f"{entry.name} cannot be run here: {report.not_run[0].reason}"
            raise UsageError("not-run", message, "See `buildkit ops coverage` for those that can.")
        return report, repro.script(device, entry, report.ops[0])


def _only(entries: Sequence[Entry], word: str) -> Entry:
    plain = [entry for entry in entries if entry.name == entry.operator] or entries
    if len(plain) != 1:
        raise UsageError(
            "usage", f"{word} could be {some(entry.name for entry in plain)}", "Name one of them."
        )
    return plain[0]

"""The operator checklist on a device: finds the service's Python, and surveys what runs there."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from buildkit.base import process
from buildkit.base.errors import UsageError
from buildkit.base.events import Events
from buildkit.measure import trace
from buildkit.measure.catalogue import Catalogue
from buildkit.model.project import Project
from buildkit.ops import coverage, kv
from buildkit.ops.bench import Bench, DeviceOptions
from buildkit.ops.coverage import ColourChange, Coverage, NotRun
from buildkit.project.resolve import resolve
from buildkit.workers.channel import WorkerSetup


def find_project(options: DeviceOptions, events: Events) -> Project | None:
    """The project, or None outside a checkout; with `--python`, also in one that cannot be resolved."""
    try:
        return resolve(options.request, need_toolchain=False)[0]
    except UsageError as error:
        if error.kind == "no-project" and not options.request.config_file:
            return None
        if not options.python or options.request.config_file or error.kind == "missing-python":
            raise
        events.warn(f"the checkout's settings are not used: {error.message}")
        return None


@contextlib.contextmanager
def opened(
    options: DeviceOptions, project: Project | None, catalogue: Catalogue, events: Events
) -> Iterator[Bench]:
    imports = [os.path.abspath(name) if name.endswith(".so") else name for name in options.imports]
    if project:
        wanted = project.preset.device
        # Left to itself the probe would settle for the CPU, and a broken driver would look like a pass.
        device = options.device or (wanted.type if project.preset.sdk else "")
        imports = [*wanted.imports, *imports] if device.partition(":")[0] == wanted.type else imports
        python, env = project.python.executable, project.service_env
    else:
        python, env, device = _interpreter(options.python), None, options.device
    service = WorkerSetup(python, env, imports, device, options.timeout)
    with process.supervised(), contextlib.ExitStack() as stack:
        stack.callback(events.progress, [])
        bench = Bench(service, options, catalogue, events)
        bench.start(stack)
        yield bench


def _interpreter(given: str | None) -> str:
    given = given or os.environ.get("BUILDKIT_PYTHON")
    if found := shutil.which(os.path.expanduser(given or "python3")):
        return found
    if given:
        hint = "Give --python the interpreter that runs the service."
        raise UsageError("missing-python", f"the interpreter {given} does not exist or cannot be run", hint)
    return sys.executable


def measure_coverage(
    options: DeviceOptions, words: Sequence[str], against: Path | None, events: Events
) -> tuple[Coverage, list[ColourChange] | None]:
    catalogue = Catalogue(options.catalogues)
    entries = catalogue.select(words)
    old = coverage.read_report(against) if against else None
    project = find_project(options, events)
    # The operators that the config says must be registered.
    targets = project.config.ops if project else {}
    promised = {op if "::" in op else f"{target}::{op}" for target, ops in targets.items() for op in ops}
    with opened(options, project, catalogue, events) as device:
        report = coverage.measure(device, entries, required={*promised, *words})
    for name in [] if words else sorted(promised - catalogue.entries.keys()):
        report.not_run.append(NotRun(name, catalogue.category(name), "the catalogue has no recipe for it"))
    if old is None:
        return report, None
    if old.machine and report.machine and old.machine.key != report.machine.key:
        events.warn(f"{against} was taken on {old.machine.device}, and this run on {report.machine.device}")
    elif old.sizes and not coverage.comparable(old, report):
        events.warn(f"{against} was taken with other sizes or another dtype")
    return report, coverage.changes(old, report, [entry.name for entry in entries] if words else None)


def measure_kv(options: DeviceOptions, contexts: Sequence[int], events: Events) -> kv.Measured:
    catalogue = Catalogue(options.catalogues)
    with opened(options, find_project(options, events), catalogue, events) as device:
        return kv.measure(device, contexts)


def kv_from_trace(options: DeviceOptions, path: Path) -> kv.Traced:
    spans = (kv.Span(event.cat.lower(), event.name, event.ts, event.dur) for event in trace.events(path))
    return kv.from_trace(spans, Catalogue(options.catalogues).patterns)

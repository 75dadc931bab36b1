"""`ops compile`: builds on after errors, installs nothing, and explains what failed."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec

from buildkit.backends.api import Attempt, Backend, BuildContext
from buildkit.backends.choose import backend_for
from buildkit.base import files, process
from buildkit.base.errors import UsageError
from buildkit.base.events import Event, Events
from buildkit.measure.catalogue import Catalogue
from buildkit.model.project import Project
from buildkit.ops import causes
from buildkit.ops.causes import Binding, BuildStep, CompileReport, TargetResult, Unit
from buildkit.project.fingerprints import Fingerprints
from buildkit.project.resolve import Request
from buildkit.session import exclusive
from buildkit.source.overlay import Overlay

# In the work dir.
_LOG, _REPORT = "ops-compile.log", "ops-compile.json"


@contextlib.contextmanager
def configured(request: Request, events: Events) -> Iterator[tuple[Project, Backend]]:
    """The configured project. Compilers write to a log: shown, a header's error would repeat for each file."""

    def pass_on(event: Event) -> None:
        if event.label:
            events.say(event.label, event.text)

    quiet = Events(pass_on, events.progress)
    with exclusive(request, quiet) as opened:
        project = opened.project
        try:
            snapshot = Overlay(project.work).sync(project.checkout, opened.scan().snapshot, quiet)
            fingerprints = Fingerprints(project, snapshot, opened.digests)
            backend = backend_for(BuildContext(project, fingerprints, opened.digests, quiet, is_survey=True))
            backend.configure()
            yield project, backend
        finally:
            files.write(project.work.path / _LOG, "\n".join(quiet.transcript) + "\n")


def all_targets(backend: Backend) -> list[str]:
    known = backend.targets()
    names = {group if group in known else name for name, group in known.items()}
    return sorted(filter(backend.compiles, names))


def compile_all(
    request: Request, named: Sequence[str], catalogue: Catalogue, events: Events
) -> CompileReport:
    with configured(request, events) as (project, backend):
        names = list(dict.fromkeys(named)) or all_targets(backend)
        if not names:
            message = "the project installs nothing that is compiled"
            raise UsageError("unknown-target", message, "Add an install().")
        attempts = backend.attempt(names)
        results = [TargetResult(name, all(each.built for each in attempts[name])) for name in names]
        steps = [_step(project, name, each) for name in names for each in attempts[name]]
        bindings = {name: _bindings(project, name, attempts[name]) for name in names}
        report = causes.analyse(results, steps, bindings, catalogue)
        files.write(project.work.path / _REPORT, msgspec.json.encode(report))
        if not all(result.built for result in results):
            events.say("log", str(project.work.path / _LOG))
        return report


def last_report(project: Project) -> CompileReport | None:
    try:
        return msgspec.json.decode((project.work.path / _REPORT).read_bytes(), type=CompileReport)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _step(project: Project, target: str, attempt: Attempt) -> BuildStep:
    errors = () if attempt.output is None else causes.errors(attempt.output, project.checkout)
    return BuildStep("" if attempt.is_generator else target, attempt.source, attempt.built, errors)


def _bindings(project: Project, target: str, attempts: Sequence[Attempt]) -> list[Binding]:
    units = {}
    for attempt in (each for each in attempts if each.source):
        text = files.read_text(attempt.text) if attempt.text and attempt.text.is_file() else ""
        units[attempt.source] = Unit(text)
        if attempt.built:
            symbols = process.run(["nm", "--defined-only", attempt.object], env=project.build_env).stdout
            units[attempt.source] = Unit(text, attempt.object.read_bytes(), symbols)
    return causes.find_bindings(target, units)

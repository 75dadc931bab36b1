"""`ops compile`: builds with Ninja told to keep going, installs nothing, and explains what failed."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from buildkit import session
from buildkit.backends.ninja import runner
from buildkit.backends.ninja.graph import Edge
from buildkit.base import files, process
from buildkit.base.errors import UsageError
from buildkit.base.events import Event, Events
from buildkit.model.costs import Costs
from buildkit.model.project import Project
from buildkit.ops import bindings, causes, diagnostics
from buildkit.ops.bindings import Binding, Unit
from buildkit.ops.catalogue import Catalogue
from buildkit.ops.causes import BuildStep, CompileReport, TargetResult
from buildkit.project.fingerprints import Fingerprints
from buildkit.project.resolve import Request
from buildkit.rebuild.check import Builder
from buildkit.source.overlay import Overlay


@contextlib.contextmanager
def configured(request: Request, events: Events) -> Iterator[Builder]:
    """The compilers' output goes to a log: shown, it would repeat a header's error for each file."""

    def pass_on(event: Event) -> None:
        if event.label:
            events.say(event.label, event.text)

    quiet = Events(pass_on, events.progress)
    with session.exclusive(request, quiet) as opened:
        project = opened.project
        try:
            snapshot = Overlay(project.work).sync(project.checkout, opened.scan().snapshot, quiet)
            yield Builder(
                project, Fingerprints(project, snapshot, opened.digests), opened.digests, quiet, Costs()
            )
        finally:
            files.write(project.work.path / "ops-compile.log", "\n".join(quiet.transcript) + "\n")


def all_targets(builder: Builder) -> list[str]:
    known = builder.tree.state.components
    names = {component.name if component.name in known else name for name, component in known.items()}
    return sorted(name for name in names if any(edge.is_compile for edge in builder.edges(name)))


def compile_all(
    request: Request, named: Sequence[str], catalogue: Catalogue, events: Events
) -> CompileReport:
    with configured(request, events) as builder:
        names = list(dict.fromkeys(named)) or all_targets(builder)
        if not names:
            raise UsageError(
                "unknown-target", "the project installs nothing that is compiled", "Add an install()."
            )
        failures = failures_of(builder, builder.compile(names, keep_going=True))
        steps = {name: _steps(builder, name, failures) for name in names}
        report = causes.analyse(
            [TargetResult(name, all(step.built for step in steps[name])) for name in names],
            [step for name in names for step in steps[name]],
            {name: _bindings(builder, name, steps[name]) for name in names},
            catalogue,
        )
        files.write(_report_path(builder.project), msgspec.json.encode(report))
        if failures:
            events.say("log", str(builder.project.work.path / "ops-compile.log"))
        return report


def last_report(project: Project) -> CompileReport | None:
    try:
        return msgspec.json.decode(_report_path(project).read_bytes(), type=CompileReport)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _report_path(project: Project) -> Path:
    return project.work.path / "ops-compile.json"


def failures_of(builder: Builder, result: runner.NinjaRun | None) -> dict[str, runner.FailedCommand]:
    """The commands that failed, by their first output."""
    if result is None:
        return {}
    if not all(failed.outputs for failed in result.failures):
        raise runner.failure(result, "compile")
    # Ninja joins the outputs with spaces, which a path may hold too.
    return {
        first: failed
        for failed in result.failures
        for words in [failed.outputs.split(" ")]
        for count in range(1, len(words) + 1)
        if builder.graph.makes(first := " ".join(words[:count]))
    }


def _steps(builder: Builder, name: str, failures: dict[str, runner.FailedCommand]) -> list[BuildStep]:
    steps = []
    for edge in builder.edges(name):
        failed = failures.get(edge.outputs[0])
        needed = builder.graph.edges_for(edge.outputs[:1])
        step = BuildStep(
            target="" if edge.is_custom else name,
            source=builder.compiler.source_of(edge) if edge.is_compile else "",
            built=not any(each.outputs[0] in failures for each in needed),
            errors=diagnostics.errors(failed.lines, builder.project.checkout) if failed else (),
        )
        steps.append(step)
    return steps


def units(builder: Builder, name: str) -> dict[str, Edge]:
    return {builder.compiler.source_of(edge): edge for edge in builder.edges(name) if edge.is_compile}


def _bindings(builder: Builder, name: str, steps: Sequence[BuildStep]) -> list[Binding]:
    built = {step.source for step in steps if step.built}
    found = {}
    for source, edge in units(builder, name).items():
        path = builder.origins.in_overlay(builder.graph.absolute(edge.inputs[0]))
        found[source] = Unit(files.read_text(path) if os.path.isfile(path) else "")
        if source in built:
            output = builder.tree.folder / edge.outputs[0]
            symbols = process.run(["nm", "--defined-only", output], env=builder.tree.env).stdout
            found[source] = Unit(found[source].text, output.read_bytes(), symbols)
    return bindings.find(name, found)

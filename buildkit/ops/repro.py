"""`ops repro`: one failure as a script or a compile command, for someone without the project or buildkit."""

import os
import pprint
import re
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from buildkit.backends.api import Attempt, Backend
from buildkit.base import files, process
from buildkit.base.errors import UsageError, some
from buildkit.base.events import Events
from buildkit.base.secrets import redact
from buildkit.measure.catalogue import Catalogue, Recipe
from buildkit.model.project import Project
from buildkit.ops import causes, checklist, compile_all, coverage
from buildkit.ops.bench import Bench, DeviceOptions
from buildkit.ops.colours import Row
from buildkit.ops.coverage import Coverage
from buildkit.workers.channel import PROBES

_OUTPUTS = ("-o", "-MF", "-MT")
_PREPROCESSED = {
    "hip": "hip-cpp-output",
    "cuda": "cuda-cpp-output",
    "c++": "c++-cpp-output",
    "c": "cpp-output",
}


class Repro(NamedTuple):
    """What was written for a failure. `text` is the script, or the compile command with its output."""

    name: str
    kind: Literal["run", "compile"]
    reason: str
    files: list[Path]
    text: str
    coverage: Coverage | None = None


def write(options: DeviceOptions, word: str, folder: Path | None, events: Events) -> Repro:
    """Reproduces an operator or a source file. It is tried again first: nothing comes from an old run."""
    folder = folder or Path("repro-" + re.sub(r"[^\w.]+", "-", word).strip("-"))
    project = checklist.find_project(options, events)
    if project and (suspects := _suspects(project, word)):
        with compile_all.configured(options.request, events) as (project, backend):
            if failed := _failing_compile(backend, suspects):
                return _bundle(project, word, failed, folder, events)
        if os.path.isfile(word):
            hint = "`buildkit ops compile` lists the files that do not."
            raise UsageError("no-failure", f"{word} compiles", hint)
        events.say("note", f"{word} compiles now; what is installed is run instead")
    catalogue = Catalogue(options.catalogues)
    entries = catalogue.select([word])
    plain = [entry for entry in entries if entry.name == entry.operator] or entries
    if len(plain) != 1:
        raise UsageError("usage", f"{word} could be {some(each.name for each in plain)}", "Name one of them.")
    (entry,) = plain
    with checklist.opened(options, project, catalogue, events) as device:
        report = coverage.measure(device, [entry], required=[entry.name])
    if not report.ops:
        message = f"{entry.name} cannot be run here: {report.not_run[0].reason}"
        raise UsageError("not-run", message, "See `buildkit ops coverage` for those that can.")
    row = report.ops[0]
    script = _script(device, entry, row)
    files.write(folder / "repro.py", script)
    return Repro(row.name, "run", row.reason, [folder / "repro.py"], script, report)


def _script(bench: Bench, entry: Recipe, row: Row) -> str:
    """A script of the code that found the failure, and the case as data: so it cannot run anything else."""
    machine = bench.machine
    spec = bench.spec(entry) | {
        "modules": [*bench.service.modules, *bench.extensions(entry)],
        "device": machine.device,
        "layout": row.layout,
        "ranks": bench.ranks if entry.group else 1,
        "backend": bench.backend if entry.group else "",
    }
    notes = [
        f"{row.name} was {row.colour} on {machine.cards[0].name if machine.cards else machine.device}, "
        f"with torch {machine.torch} and Python {machine.python}:",
        row.reason,
        "",
        f"Inputs ({row.layout}):",
        *(f"  {line}" for line in row.inputs),
        "",
        "Run this file with Python. It exits with 0 only if the result agrees with the reference.",
        "The extension's path, the sizes, the call and the reference are in CASE, at the end.",
    ]
    header = textwrap.indent("\n".join(notes), "# ", lambda line: True)
    runner = (PROBES / "ops_case.py").read_text("utf-8")
    case = pprint.pformat(spec, width=110, sort_dicts=False)
    return f'{header}\n{runner}\n\nCASE = {case}\n\nif __name__ == "__main__":\n    reproduce(CASE)\n'


def _suspects(project: Project, word: str) -> list[str]:
    """The file that is named, or those that blocked the operator in the last `ops compile`."""
    if os.path.isfile(word):
        return [os.path.relpath(os.path.realpath(word), project.checkout)]
    last = compile_all.last_report(project)
    blocked = [op for op in last.ops if op.status != "compiled"] if last else []
    return next((op.sources for op in blocked if word in (op.name, op.name.partition("::")[2])), [])


def _failing_compile(backend: Backend, sources: list[str]) -> Attempt | None:
    targets = {source: name for name in compile_all.all_targets(backend) for source in backend.compiles(name)}
    if not targets.keys() & sources:
        hint = "Name an operator, or a file that is compiled rather than included."
        raise UsageError("usage", f"no target compiles {sources[0]}", hint)
    attempts = (backend.attempt_source(targets[source], source) for source in sources if source in targets)
    return next((attempt for attempt in attempts if not attempt.built), None)


def _sdk_exports(project: Project) -> str:
    sdk = project.toolchain.sdk
    needed = [(name, value) for name, value in project.own_env.items() if sdk and sdk in value]
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in needed if name.isidentifier())


def _bundle(project: Project, word: str, failed: Attempt, folder: Path, events: Events) -> Repro:
    lines, command, build = failed.output or [], failed.command, project.work.build
    error, env = causes.errors(lines, project.checkout)[0], project.build_env | {"LC_ALL": "C.UTF-8"}
    source = command[command.index("-c") + 1]
    preprocessing = ["-E" if part == "-c" else part for part in _without(command, _OUTPUTS)]
    preprocessed = process.run(preprocessing, cwd=build, env=env)
    version = process.run([command[0], "--version"], cwd=build, env=env).stdout
    name = Path(source).name + (".i" if source.endswith(".c") else ".ii")
    how, said = f"{version}\nIn {build}:\n{process.quote(command)}\n", "\n".join(lines) + "\n"
    contents = {"command.txt": how, "errors.txt": said}
    # Without a header there is no preprocessed source, and the message is all that there is to send.
    if preprocessed.code:
        contents[Path(source).name] = files.read_text(build / source)
        events.warn("the error stops the preprocessor, so the source is given as it is")
    else:
        contents[name] = preprocessed.stdout
        again = process.quote(_standalone(command, name))
        contents["repro.sh"] = f'#!/bin/sh\n{_sdk_exports(project)}cd "$(dirname "$0")" && exec {again}\n'
    for file, text in contents.items():
        files.write(folder / file, text if file == name else redact(text))
    if "repro.sh" in contents:
        (folder / "repro.sh").chmod(0o755)
        tried = process.run(["sh", folder.absolute() / "repro.sh"], env=os.environ | {"LC_ALL": "C.UTF-8"})
        if error.message not in tried.stdout + tried.stderr:
            events.warn("repro.sh does not show the same error here: point the vendor to command.txt")
    reason = f"does not compile: {error.place or failed.source}: {error.message}"
    return Repro(word, "compile", reason, [folder / file for file in contents], how + said)


def _standalone(command: Sequence[str], preprocessed: str) -> list[str]:
    """The compile command for the preprocessed source, which needs no header."""
    words = _without(command, (*_OUTPUTS, "-c", "-I", "-isystem", "-iquote", "-include", "-D", "-U"))
    words = [word for word in words if not word.startswith(("-I", "-D", "-U"))]
    if "-x" in words:
        at = words.index("-x") + 1
        words[at] = _PREPROCESSED.get(words[at], words[at])
    return [*words, "-c", preprocessed, "-o", "repro.o"]


def _without(command: Sequence[str], options: Sequence[str]) -> list[str]:
    """Drops these options, each with the word after it, and the request for a depfile."""
    dropped = {at for index, word in enumerate(command) if word in options for at in (index, index + 1)}
    kept = (word for index, word in enumerate(command) if index not in dropped)
    return [word for word in kept if word not in ("-MD", "-MMD")]

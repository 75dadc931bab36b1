"""Runs the project's build script in the overlay, with the service's Python, and finds out what it read."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from buildkit.backends.ninja import access_times
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.script.answer import Answer
from buildkit.base import files, mounts, process
from buildkit.base.errors import BuildkitError, Failure, UsageError, some
from buildkit.compile.settings import SHIM
from buildkit.model import inputs
from buildkit.model.inputs import FileContent, FolderNames, Input, Search, Variable
from buildkit.model.project import Project
from buildkit.project import advice, environment, interpreter, schema

# They differ from shell to shell, and say how to print.
_OF_THE_SHELL = [
    "_",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "SHELL",
    "TERM*",
    "COLUMNS",
    "LINES",
    "LANG*",
    "LC_*",
    "*COLOR*",
]
# buildkit brings the first two, and setuptools has taken over the third.
_NOT_NEEDED = re.compile(r"(cmake|ninja|wheel)\b(?![.-])")


class Ran(NamedTuple):
    answer: Answer
    read: set[Input]
    output: list[str]


def run(tree: Tree, *, stop_at_cmake: bool = False, really: int = 0) -> Ran:
    """Its compiles and links are only noted. With `really`, a number of jobs, they are run, through the shim."""
    project, work = tree.project, tree.project.work
    watched = access_times.start(project, tree.fingerprints)
    question_file, answer_file = tree.folder / "buildkit.question", tree.folder / "buildkit.answer"
    (temporary := tree.folder / "tmp").mkdir(exist_ok=True)
    question = {
        "backend": project.backend,
        "script": project.script,
        "arguments": project.config.setup_args,
        "overlay": str(work.overlay),
        "checkout": str(project.checkout),
        "watched": [f"{work.overlay}/{path}" for path in watched.paths],
        "build": str(tree.folder),
        "folders": {"base": f"{tree.folder}/base", "temp": f"{tree.folder}/temp", "lib": str(work.wheel)},
        "stop_at_cmake": stop_at_cmake,
        "shim": str(work.tools / SHIM) if really else None,
        "jobs": really,
        "ninja": str(tree.ninja),
        "answer": str(answer_file),
    }
    files.write(question_file, json.dumps(question))
    command = [*interpreter.probe_command(project.python.executable, "build_script"), str(question_file)]
    tree.events.log(f"$ {process.quote(command)}")
    env = _environment(tree, temporary, stop_at_cmake=stop_at_cmake)
    done = process.stream(command, tree.events.log, cwd=work.overlay / project.subfolder, env=env)
    output = done.stdout.splitlines()
    if not answer_file.exists():
        raise failure(project, [*output, f"It {process.describe_exit(done.code)}."])
    answer = msgspec.convert(json.loads(answer_file.read_bytes()), Answer)
    for path in (question_file, answer_file, temporary):
        files.remove_tree(path)
    return Ran(answer, _inputs(tree, answer, watched.reads()), output)


def failure(project: Project, output: list[str]) -> BuildkitError:
    lines = [line.replace(str(project.work.overlay), str(project.checkout)) for line in output]
    message = f"{name(project)} failed:\n" + "\n".join(lines[-30:]).strip()
    hint = advice.explain(message) or "Start at the last line. The log has all that it printed."
    return lacking(project, message) or Failure("configure", message, hint)


def lacking(project: Project, message: str) -> UsageError | None:
    """For a configure that failed, if the service's Python lacks something that the project says it needs."""
    metadata = project.checkout / project.subfolder / "pyproject.toml"
    table = schema.read_toml(metadata).get("build-system", {}) if metadata.exists() else {}
    wanted = [each for each in table.get("requires", ["setuptools"]) if not _NOT_NEEDED.match(each)]
    if not (
        missing := interpreter.ask(project.python.executable, "requirements", wanted, project.service_env)
    ):
        return None
    fix = process.quote([project.python.executable, "-m", "pip", "install", *missing])
    return UsageError(
        "missing-requirement",
        f"{message}\nThe build requires {some(missing)}, which the service's Python lacks.",
        f"Run `{fix}`.",
    )


def name(project: Project) -> str:
    return project.script or project.backend


def _environment(tree: Tree, temporary: Path, *, stop_at_cmake: bool) -> dict[str, str]:
    """The user's whole one, as under pip. What the script asks of it becomes an input."""
    project = tree.project
    tools = [os.path.dirname(path) for path in (project.toolchain.ninja, project.toolchain.cmake)]
    launchers = (f"CMAKE_{language}_COMPILER_LAUNCHER" for language in ("C", "CXX", "CUDA", "HIP"))
    return {
        **project.service_env,
        **tree.env,
        **dict.fromkeys(() if stop_at_cmake else launchers, str(project.work.tools / SHIM)),
        "PATH": os.pathsep.join([tree.env["PATH"], os.path.dirname(project.python.executable), *tools]),
        "PWD": str(project.work.overlay / project.subfolder),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(temporary),
        # Under ROCm, torch links the objects in the order of a set.
        "PYTHONHASHSEED": "0",
        # Cython goes by times, and would keep a C file from the checkout.
        "CYTHON_FORCE_REGEN": "1",
    }


def _inputs(tree: Tree, answer: Answer, accessed: list[Input]) -> set[Input]:
    project, fingerprints = tree.project, tree.fingerprints
    opened = (path for path in answer.files if not mounts.is_virtual(path) and os.path.isfile(path))
    read = {*accessed, *fingerprints.inputs_at(opened), *_searches(tree, answer)}
    if inputs.CPU_FILE in answer.files or any(
        "=native" in word for step in answer.steps for word in step.words
    ):
        read.add(inputs.CpuFeatures())
    own = os.path.join(project.subfolder, "")
    read |= {
        FileContent(own + each) for each in (project.script or "setup.py", "setup.cfg", "pyproject.toml")
    }
    # The search for packages was hidden, and git may ignore an archive in a folder that was listed.
    read.add(Search(own, "**/__init__.py"))
    read |= {Search(each.path, "*.a") for each in accessed if isinstance(each, FolderNames)}
    # A script may also ask a copy of the environment, or leave the asking to a shell.
    scripts = (
        project.work.overlay / path
        for path in inputs.checkout_files(accessed)
        if path.endswith((".py", ".sh"))
    )
    named = (word for path in scripts for word in re.findall(r"[\"'${]([A-Z]\w+)", files.read_text(path)))
    variables = {*answer.variables, *named}
    ignored = environment.matching(variables, [*project.preset.environment.passed, *_OF_THE_SHELL])
    return read | set(map(Variable, variables.difference(ignored)))


def _searches(tree: Tree, answer: Answer) -> Iterator[Search]:
    work = str(tree.project.work.path)
    for folder, pattern in answer.searches:
        while not (folder.startswith(work) or os.path.isdir(folder)):
            folder, pattern = os.path.dirname(folder) or "/", glob.escape(os.path.basename(folder))
        place = tree.fingerprints.input_at(os.path.join(folder, ""))
        if pattern and place and not mounts.is_virtual(place.path):
            yield Search(place.path, pattern)

"""Runs the project's build in the overlay, with the service's Python, and turns what it asked about into inputs.

When one of them changes, the script runs again.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from buildkit.backends.ninja import commands
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files, mounts, process
from buildkit.base.errors import BuildkitError, Failure, UsageError, some
from buildkit.model import inputs
from buildkit.model.inputs import FileContent, FolderNames, Input, Search, Variable
from buildkit.model.project import Project
from buildkit.probes.commands import REQUEST
from buildkit.project import advice, build_system, environment, interpreter
from buildkit.shim.settings import SHIM

# buildkit brings these.
_NOT_NEEDED = re.compile(r"(cmake|ninja)\b(?![.-])")
# Under these names, a program that the script starts finds the shim on its PATH. The SDK's compilers are
# left out, since programs find the SDK by where those are.
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++")
# Libraries ask for these to know how to print. They count only when the project's own code asks.
_HOW_TO_PRINT = ["TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "CLICOLOR", "CLICOLOR_FORCE"]
_HOW_TO_PRINT += ["COLUMNS", "LINES", "SHELL", "SHLVL", "OLDPWD"]
_HOW_TO_PRINT += ["LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES"]


class Call(Struct):
    """A command of the script's."""

    words: list[str]
    folder: str
    # The variables that the script has set for it, and with None those that it has removed.
    env: dict[str, str | None]


class Step(Call):
    """A compile, a link, or a command such as `strip` that changes the output of one."""

    # Only of a compile: the shim with its options, and the source.
    launcher: list[str]
    source: str
    output: str
    began: float


class Hipify(Struct):
    calls: list[dict[str, Any]] = []
    # Each file that it read, with its translation, or with itself if it needs none.
    results: dict[str, str] = {}


class Answer(Struct):
    """What `probes/build_script.py` says of one run. Its `Commands` and `Reads` describe the fields."""

    failed: bool
    download: str
    steps: list[Step]
    programs: list[str]
    tools: list[str]
    hipify: Hipify
    files: list[str]
    origins: dict[str, str]
    copied: list[str]
    written: list[str]
    packed: dict[str, str]
    searches: list[tuple[str, str]]
    variables: dict[str, bool]
    # What the script printed. `run` fills this in.
    output: list[str] = []


def run(tree: Tree, jobs: int, serve: Callable[[Call], int | None], *, is_survey: bool) -> Answer:
    """Runs the build. `serve` is offered each call of CMake, Make or Ninja, and gives a code if it takes it."""
    project, folder = tree.project, tree.work.script
    files.remove_tree(folder)
    for name in ("tmp", "steps", "wheels"):
        (folder / name).mkdir(parents=True)
    os.mkfifo(folder / "replies")
    files.write(folder / "question", json.dumps(_question(tree, jobs) | {"is_survey": is_survey}))
    output = []

    def on_line(line: str) -> None:
        if line.startswith(REQUEST):
            code = serve(msgspec.convert(json.loads(line.removeprefix(REQUEST)), Call))
            (folder / "replies").write_text(json.dumps(code))
        else:
            output.append(line)
            tree.events.log(line)

    probe = interpreter.probe_command(project.python.executable, "build_script")
    command = [*probe, str(folder / "question")]
    tree.events.log(f"$ {process.quote(command)}")
    top = project.work.overlay / project.subfolder
    done = process.stream(command, on_line, cwd=top, env=project.service_env | tree.env | own_variables(tree))
    if not (folder / "answer").exists():
        raise failure(project, [*output, f"It {process.describe_exit(done.code)}."])
    answer = msgspec.convert(json.loads((folder / "answer").read_bytes()), Answer)
    return msgspec.structs.replace(answer, output=output)


def own_variables(tree: Tree) -> dict[str, str]:
    """What buildkit sets for the script. Otherwise it has the user's whole environment, as under pip."""
    project = tree.project
    return {
        "PWD": str(project.work.overlay / project.subfolder),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(project.work.script / "tmp"),
        # Under ROCm, torch links the objects in the order of a set.
        "PYTHONHASHSEED": "0",
        # Cython goes by times, and would keep a C file from the checkout.
        "CYTHON_FORCE_REGEN": "1",
    }


def _question(tree: Tree, jobs: int) -> dict[str, object]:
    project, work = tree.project, tree.work
    table = build_system.table_of(project.checkout / project.subfolder)
    shim = str(work.tools / SHIM)
    defines = [word for name, value in project.defined.items() for word in (f"-U{name}", f"-D{name}={value}")]
    settings = {
        # A profiler shows the names of a library that is not stripped.
        "scikit-build-core": {"build-dir": f"{work.build}/cmake", "install.strip": "false"},
        # A folder with another name each time would make every compile new to the cache.
        "mesonpy": {"build-dir": f"{work.build}/meson"},
    }
    is_declared = project.script in ("", "setup.py") and "build-backend" in table
    return {
        "backend": table["build-backend"] if is_declared else "setuptools.build_meta:__legacy__",
        "backend_path": table.get("backend-path", []),
        "settings": settings.get(project.backend, {}),
        "script": project.script,
        "arguments": project.config.setup_args,
        "overlay": str(work.overlay),
        "checkout": str(project.checkout),
        "env": tree.env,
        "jobs": jobs,
        "shim": shim,
        "ninja": str(tree.ninja),
        "defines": defines,
        "linker_lists": "dependency-file" in process.run(["sh", "-c", "ld --help"], env=tree.env).stdout,
        # For the programs that buildkit does not know. CMake finds a device compiler by other means than PATH.
        "compilers": str(_write_compilers(tree, defines)),
        "launchers": {f"CMAKE_{language}_COMPILER_LAUNCHER": shim for language in ("CUDA", "HIP")},
        "cache_variables": [f"-D{name}={value}" for name, value in project.given_variables.items()],
        **{name: str(work.script / name) for name in ("steps", "wheels", "replies", "answer")},
    }


def _write_compilers(tree: Tree, defines: list[str]) -> Path:
    folder, path = tree.work.tools / "compilers", tree.env["PATH"]
    files.remove_tree(folder)
    # By itself, ccache can give a stale object. The shim asks it, and checks its answer.
    scripts = {"ccache": 'case $1 in -*) exit 0 ;; esac; exec "$@"'}
    for name in _COMPILERS:
        if real := shutil.which(name, path=path):
            shim = shlex.join([str(tree.work.tools / SHIM), real])
            scripts[name] = f'PATH={shlex.quote(path)} exec {shim} "$@" {shlex.join(defines)}'
    for name, line in scripts.items():
        files.write(folder / name, f"#!/bin/sh\n{line}\n", executable=True)
    return folder


def failure(project: Project, output: list[str]) -> BuildkitError:
    lines = [line.replace(str(project.work.overlay), str(project.checkout)) for line in output]
    message = f"{name(project)} failed:\n" + "\n".join(lines[-30:]).strip()
    hint = advice.explain(message) or "Start at the last line. The log has all that it printed."
    return lacking(project, message) or Failure("configure", message, hint)


def lacking(project: Project, message: str) -> UsageError | None:
    """The error for a failed build, if the service's Python lacks something that the project says it needs."""
    required = build_system.table_of(project.checkout / project.subfolder).get("requires", ["setuptools"])
    # Since 70.1, setuptools makes wheels by itself.
    wanted = [each for each in required if not (_NOT_NEEDED.match(each) or each == "wheel")]
    wanted += ["wheel"] * ("invalid command 'bdist_wheel'" in message)
    missing = interpreter.ask(project.python.executable, "requirements", wanted, project.service_env)
    if not missing:
        return None
    fix = process.quote([project.python.executable, "-m", "pip", "install", *missing])
    message += f"\nThe build requires {some(missing)}, which the service's Python lacks."
    return UsageError("missing-requirement", message, f"Run `{fix}`.")


def name(project: Project) -> str:
    return project.script or project.backend


def script_inputs(tree: Tree, answer: Answer, opened: Iterable[str]) -> set[Input]:
    """The script's inputs. `opened` are further files whose content its result may hold."""
    project = tree.project
    own_metadata = os.path.dirname(project.python.wheel_record or "")
    named = (path for path in (*answer.files, *answer.tools, *opened) if not mounts.is_virtual(path))
    paths = [path for path in named if os.path.dirname(path) != own_metadata and not os.path.isdir(path)]
    read: set[Input] = {*tree.fingerprints.inputs_at(paths), *_searches(tree, answer)}
    own = (project.script or "setup.py", "setup.cfg", "pyproject.toml")
    read |= {FileContent(os.path.join(project.subfolder, "") + name) for name in own}
    is_native = any("=native" in word for step in answer.steps for word in step.words)
    if is_native or inputs.CPU_FILE in answer.files:
        read.add(inputs.CpuFeatures())
    return read | _variables(tree, answer, read)


def without_its_own_folders(tree: Tree, read: Iterable[Input]) -> set[Input]:
    """Replaces each input in a folder that the build made, such as build/, by that folder: a checkout lacks it."""
    folders = set(tree.fingerprints.below(""))

    def outermost(given: Input) -> Input:
        if isinstance(given, inputs.Place) and inputs.is_in_checkout(given):
            for slash in re.finditer("/", given.path):
                folder = given.path[: slash.end()]
                if folder not in folders:
                    return FolderNames(folder) if tree.overlay.path(folder).is_dir() else given
        return given

    return set(map(outermost, read))


def _searches(tree: Tree, answer: Answer) -> Iterator[Input]:
    for search in commands.searches(tree, answer.searches):
        # Under pip, the folders above the work dir would be others.
        is_above = files.relative_to(str(tree.work.path), os.path.normpath(search.path))
        if not (is_above or mounts.is_virtual(search.path)):
            # The top folder is listed for many reasons, and holds much that is ignored.
            yield FolderNames("") if search == Search("", "*") else search


def _variables(tree: Tree, answer: Answer, read: Iterable[Input]) -> set[Input]:
    project = tree.project
    # A script may also ask a copy of the environment, or go through it for a prefix.
    scripts = (tree.overlay.path(path) for path in inputs.checkout_files(read) if path.endswith(".py"))
    texts = (files.read_text(path) for path in scripts if path.is_file())
    words = (word for text in texts for word in re.findall(r"[\"']([A-Z]\w+)", text))
    names = {word + "*" * word.endswith("_") for word in words}.union(answer.variables)
    names -= set(environment.matching(names, [*project.preset.environment.passed, *_HOW_TO_PRINT]))
    names |= {name for name, is_by_project in answer.variables.items() if is_by_project}
    return set(map(Variable, names - own_variables(tree).keys()))

"""Takes CMake's arguments from the setup.py, or from the scikit-build-core, that would call it."""

import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from buildkit.backends.ninja.tree import Tree
from buildkit.backends.script import run as script
from buildkit.backends.script.answer import Step
from buildkit.base import files
from buildkit.base.errors import UsageError
from buildkit.model.inputs import Input

_FILE = "from_script.json"
_WITH_A_VALUE = re.compile(r"-[DCSBGAT]|--(preset|toolchain|install-prefix)")
# scikit-build-core makes its wheel in a temporary folder.
_TEMPORARY_WHEEL = r"/tmp/[^/]+/wheel/"


class Given(Struct):
    """Empty for a project that is built by CMake alone."""

    variables: dict[str, str] = {}
    # The other arguments, such as `-C FILE`.
    arguments: list[str] = []
    env: dict[str, str] = {}
    source: str = ""
    # Where `cmake --install` is told to put things, and the components that it is asked for.
    prefix: str = ""
    components: list[str] = []
    is_known: bool = False


def load(tree: Tree) -> Given:
    path = tree.folder / _FILE
    return msgspec.json.decode(path.read_bytes(), type=Given) if path.exists() else Given()


def ask(tree: Tree) -> tuple[Given, set[Input]]:
    """Also returns what the script read."""
    project = tree.project
    if not (project.script or project.backend == "scikit-build-core"):
        return Given(), set()
    ran = script.run(tree, stop_at_cmake=True)
    # What a script does after the call may well fail, as nothing was built.
    calls = [call for call in ran.answer.cmake if not {"--build", "--install"} & set(call.words)]
    if not calls:
        error = script.failure(project, ran.output)
        if not project.script:
            tree.fingerprints.take(ran.read)
            raise error
        if ran.answer.failed:
            cause = error.message.splitlines()[-1]
            tree.events.warn(
                f"CMake gets none of the variables that {project.script} may have for it: {cause}"
            )
        return Given(), ran.read
    if len({_read_call(call).source for call in calls}) > 1:
        message = f"{project.script} builds more than one CMake project"
        raise UsageError(
            "config", message, 'Set backend = "setuptools", which runs it in full for each edit.'
        )
    given = _read_call(calls[0])
    for call in ran.answer.cmake:
        for option, value in zip(call.words, call.words[1:], strict=False):
            if option == "--component":
                given.components.append(value)
            elif option == "--prefix":
                given.prefix = os.path.normpath(os.path.join(call.folder, value))
    text = _lasting(tree, msgspec.json.encode(given).decode())
    for argument in given.arguments:
        if argument.startswith(f"-C{tree.folder}/"):
            files.write(Path(argument[2:]), _lasting(tree, files.read_text(argument[2:])))
    files.write(tree.folder / _FILE, text)
    return load(tree), ran.read


def _lasting(tree: Tree, text: str) -> str:
    return re.sub(
        re.escape(str(tree.folder)) + _TEMPORARY_WHEEL, lambda _: f"{tree.project.work.wheel.parent}/", text
    )


def _read_call(call: Step) -> Given:
    given, rest = Given(env=call.env, is_known=True), iter(call.words[1:])
    for word in rest:
        if _WITH_A_VALUE.fullmatch(word):
            word += "=" * word.startswith("--") + next(rest, "")
        if variable := re.fullmatch(r"-D([^:=]+)(?::\w+)?=(.*)", word, re.DOTALL):
            given.variables[variable[1]] = variable[2]
        elif word.startswith("-S") or (word and not word.startswith("-")):
            given.source = os.path.normpath(os.path.join(call.folder, word.removeprefix("-S")))
        elif word.startswith("-C"):
            given.arguments.append(f"-C{os.path.join(call.folder, word[2:])}")
        elif word.startswith("--toolchain"):
            given.arguments.append(word)
    given.prefix = given.variables.get("CMAKE_INSTALL_PREFIX", "")
    return given

"""Carries out the calls of CMake that a project's script makes, so that what they read becomes known.

The build tree lies where the script wants it. Later edits are then built there without the script.
"""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from buildkit.backends.cmake import configure, file_api, staging
from buildkit.backends.cmake.presets import Given
from buildkit.backends.ninja import hipify
from buildkit.backends.ninja.graph import Graph
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.wheel.run import Call
from buildkit.base.errors import BuildkitError
from buildkit.model.inputs import Digested, Input

_WITH_A_VALUE = re.compile(r"-[DCSBGATU]|--(preset|toolchain|install-prefix)")
_BUILD_OPTIONS_WITH_A_VALUE = ("--config", "-l", "-d")


class SeveralConfigures(Exception):
    """The script needs more than the one build tree that buildkit keeps."""


class CMakeCalls:
    def __init__(self, tree: Tree, build: Callable[[list[str]], None]) -> None:
        self._tree = tree
        self._build = build  # Makes these goals, or raises.
        self.is_configured = False
        self.read: set[Input] = set()
        self.goals: list[str] = []
        self.installs: list[Call] = []
        self.read_by_installs: Digested = {}
        # Of the last call that failed.
        self.error: BuildkitError | None = None

    def serve(self, call: Call) -> int | None:
        """Carries out a call and returns its exit code, or None for one that has to be run as it is."""
        try:
            return 0 if self._carry_out(call) else None
        except BuildkitError as error:
            self.error = error
            return 1

    def _carry_out(self, call: Call) -> bool:
        program, *words = call.words
        is_cmake = os.path.basename(program).startswith("cmake")
        if is_cmake and words[:1] not in (["--build"], ["--install"]):
            return self._configure(call)
        folder, goals = _folder_and_goals(call)
        if not (self.is_configured and folder == self._tree.folder):
            return False
        if words[:1] == ["--install"]:
            self._install(call)
            return True
        wanted = ["all" if goal == "install" else goal for goal in goals] or ["all"]
        self._tree.state.env = call.env
        self.goals += wanted
        self._build(wanted)
        if "install" in goals:
            self._install(Call([program, "--install", str(folder)], call.folder, call.env))
        return True

    def _configure(self, call: Call) -> bool:
        tree, work = self._tree, self._tree.work
        if any(word in ("-E", "-P", "--help") or word.startswith("--preset") for word in call.words):
            return False
        if self.is_configured or self.error:
            raise SeveralConfigures
        given, folder = _arguments(call)
        if not (folder.is_relative_to(work.overlay) or folder.is_relative_to(work.build)):
            return False
        folder.mkdir(parents=True, exist_ok=True)
        tree.state.folder, tree.state.env = str(folder), call.env
        self.read = configure.run(tree, given)
        hipify.forget_others(tree, Graph.read(tree.folder))
        self.is_configured = True
        return True

    def _install(self, call: Call) -> None:
        self.installs.append(call)
        self.read_by_installs |= install(self._tree, call, None)


def install(tree: Tree, call: Call, root: Path | None) -> Digested:
    """Runs a script's `cmake --install`, below `root` if there is one. Returns what it read."""
    named = [value for option, value in itertools.pairwise(call.words) if option == "--component"]
    known = file_api.Reply(tree.folder).install_components()
    components = [component for name, component in known.items() if name in named or not named]
    return staging.install(tree, call.words[1:], Path(call.folder), root, components)


def _folder_and_goals(call: Call) -> tuple[Path, list[str]]:
    """The build tree and the goals in a call of `cmake --build`, `cmake --install`, Make or Ninja."""
    folder, goals, rest = call.folder, [], iter(call.words[1:])
    for word in rest:
        if word in ("--build", "--install", "-C"):
            folder = os.path.join(folder, next(rest, ""))
        elif word in _BUILD_OPTIONS_WITH_A_VALUE:
            next(rest, None)
        elif word.startswith("--target="):
            goals.append(word.removeprefix("--target="))
        elif not (word.startswith("-") or word.isdigit() or "=" in word):
            goals.append(word)
    return Path(os.path.normpath(folder)), goals


def _arguments(call: Call) -> tuple[Given, Path]:
    """The arguments of a configure, and its build tree."""
    variables, arguments, source, build = {}, [], ".", "."
    rest = iter(call.words[1:])
    for word in rest:
        if _WITH_A_VALUE.fullmatch(word):
            word += "=" * word.startswith("--") + next(rest, "")
        if variable := re.fullmatch(r"-D([^:=]+)(?::(\w+))?=(.*)", word, re.DOTALL):
            variables[variable[1]] = variable[3]
        elif word.startswith("-B"):
            build = word[2:]
        elif word.startswith("-S") or (word and not word.startswith("-")):
            source = word.removeprefix("-S")
        if word.startswith(("-D", "-C", "-U", "--toolchain", "--install-prefix")):
            arguments.append(word)
    source, build = (os.path.normpath(os.path.join(call.folder, path)) for path in (source, build))
    return Given(variables, arguments, Path(source), Path(call.folder)), Path(build)

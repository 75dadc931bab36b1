"""Turns what the project's script asked about into inputs. When one of them changes, the script runs again."""

import glob
import os
import re
from collections.abc import Iterable, Iterator

from buildkit.backends.ninja.tree import Tree
from buildkit.backends.wheel import run
from buildkit.backends.wheel.run import Answer
from buildkit.base import files, mounts
from buildkit.model import inputs
from buildkit.model.inputs import FileContent, FolderNames, Input, Search, Variable
from buildkit.project import environment

# Libraries ask for these to know how to print. They count only when the project's own code asks.
_HOW_TO_PRINT = ["TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "CLICOLOR", "CLICOLOR_FORCE"]
_HOW_TO_PRINT += ["COLUMNS", "LINES", "SHELL", "SHLVL", "OLDPWD"]
_HOW_TO_PRINT += ["LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES"]


def find(tree: Tree, answer: Answer, opened: Iterable[str]) -> set[Input]:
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
    """Reduces what lies in a folder of the build's making, such as build/, to it: a clean checkout has none."""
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
    work = str(tree.work.path)
    for folder, pattern in answer.searches:
        while not (folder.startswith(work) or os.path.isdir(folder)):
            folder, pattern = os.path.dirname(folder) or "/", glob.escape(os.path.basename(folder))
        if files.relative_to(work, folder):  # Under pip, the folders above would be others.
            continue
        place = tree.fingerprints.input_at(os.path.join(folder, ""))
        if pattern and place and not mounts.is_virtual(place.path):
            # The top folder is listed for many reasons, and holds much that is ignored.
            yield FolderNames("") if (place.path, pattern) == ("", "*") else Search(place.path, pattern)


def _variables(tree: Tree, answer: Answer, read: Iterable[Input]) -> set[Input]:
    project = tree.project
    # A script may also ask a copy of the environment, or go through it for a prefix.
    scripts = (tree.overlay.path(path) for path in inputs.checkout_files(read) if path.endswith(".py"))
    texts = (files.read_text(path) for path in scripts if path.is_file())
    words = (word for text in texts for word in re.findall(r"[\"']([A-Z]\w+)", text))
    names = {word + "*" * word.endswith("_") for word in words}.union(answer.variables)
    names -= set(environment.matching(names, [*project.preset.environment.passed, *_HOW_TO_PRINT]))
    names |= {name for name, is_by_project in answer.variables.items() if is_by_project}
    return set(map(Variable, names - run.own_variables(tree).keys()))

"""Moves all that earlier builds left out of a configure's sight, and afterwards brings back what still counts.

A project may test for anything that it once made, so only an empty tree gives what a clean build would.
"""

import glob
import os
import re
from collections.abc import Iterable

from buildkit.backends.ninja.graph import Graph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files

_STAYING = ("buildkit.state", "buildkit.written", "buildkit-ninja")
_NINJAS = (".ninja_log", ".ninja_deps")
# No custom command reads these, and they differ after almost any configure.
_CMAKES_OWN = re.compile(
    r"/(CMakeFiles|\.cmake|\.git|[^/]*-subbuild|[^/]*-tmp)(/|$)"
    r"|/(build\.ninja|CMakeCache\.txt|compile_commands\.json|cmake_install\.cmake)$"
)


def clear(tree: Tree) -> None:
    """After a configure that failed, what was set aside for it stays, and what it made goes."""
    work, is_first = tree.project.work, not tree.project.work.aside.exists()
    left = [f"{work.build}/{name}" for name in os.listdir(work.build) if name not in _STAYING]
    for path in [*left, str(work.deps), *tree.overlay.additions(tree.fingerprints.snapshot)]:
        if not is_first:
            files.remove_tree(path)
        elif os.path.lexists(path):
            _move(path, _place(tree, path))
    work.aside.mkdir(exist_ok=True)


def bring_back(tree: Tree, graph: Graph, made: Iterable[str]) -> None:
    """Objects, hipify's files, and the files of custom commands that are still the same. `made` is CMake's."""
    state, written = tree.state, tree.written
    before, generated = written.configured(), written.generated()
    commands = {edge.outputs[0]: edge.command_digest for edge in graph.edges() if edge.is_custom}
    same = {name for name, made_by in state.made.items() if commands.get(name) == made_by.command}
    written.note_configure(made, generated)
    differing = {path for path, _ in before.items() ^ written.configured().items()}
    # A command may read what CMake wrote without saying so.
    if not all(
        map(_CMAKES_OWN.search, (path.removeprefix(str(tree.project.work.path)) for path in differing))
    ):
        same = set()
    while (
        lost := {name for makers in generated.values() if not same.issuperset(makers) for name in makers}
        & same
    ):
        same -= lost
    state.made = {name: state.made[name] for name in same}

    paths = [path for path, makers in generated.items() if same.issuperset(makers)]
    written.note_configure(written.configured(), paths)
    paths += (f"{tree.folder}/{name}" for name in _NINJAS)
    paths += (path for known in state.translations.values() for path in known.paths())
    for edge in graph.edges():
        if edge.is_compile:
            # With its receipt, and whatever else the compiler wrote beside it.
            stem = os.path.splitext(graph.absolute(edge.outputs[0]))[0]
            place = _place(tree, stem)
            paths += (stem + path[len(place) :] for path in glob.glob(f"{glob.escape(place)}.*"))
    for path in paths:
        if os.path.isdir(place := _place(tree, path)) and not os.path.islink(place):
            os.makedirs(path, exist_ok=True)
        elif os.path.lexists(place) and not os.path.lexists(path):
            _move(place, path)
    files.remove_tree(tree.project.work.aside)


def _place(tree: Tree, path: str) -> str:
    work = tree.project.work
    return f"{work.aside}/{path.removeprefix(str(work.path)).lstrip('/')}"


def _move(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.rename(source, target)

"""When a configure has to run, and what goes around it so that it runs as if for the first time.

A project may test for anything that it once made, so only an empty tree gives what a clean build would.
Earlier builds' files are stashed meanwhile, and kept copies of downloads spare it the network.
"""

import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from buildkit.backends.ninja.graph import Graph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import cachefile, digests, files, units
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Activity
from buildkit.model.inputs import ACCELERATE, FileContent, Input, describe

_DOWNLOADS_INDEX = "index"
_VERSIONS_KEPT = 3
_STAYING = ("buildkit.state", "buildkit.written", "buildkit-ninja")
_NINJAS = (".ninja_log", ".ninja_deps")
# No custom command reads these, and they differ after almost any configure.
_CMAKES_OWN = re.compile(
    r"/(CMakeFiles|\.cmake|\.git|[^/]*-subbuild|[^/]*-tmp)(/|$)"
    r"|/(build\.ninja|CMakeCache\.txt|compile_commands\.json|cmake_install\.cmake)$"
)


def cause(tree: Tree, summary: str) -> str:
    """Why a configure has to run, or empty. `summary` stands for what buildkit tells it. This changes nothing."""
    state = tree.state
    if state.configured is None:
        return state.unfinished or "the build tree is new"
    changes = tree.fingerprints.changes(state.configured, settings=True)
    if changed := describe(change for change in changes if change.input != ACCELERATE):
        return f"changed: {some(changed, 3)}"
    if state.summary != summary:
        return "buildkit's tools or folders have changed"
    if tree.artifacts.is_lost or tree.work.stash.exists():
        return "the list of what it wrote is damaged"
    if damaged := list(tree.artifacts.damaged(tree.artifacts.configured().keys() - _hipified(tree))):
        return f"not as it wrote them: {some((Path(path).name for path in damaged), 3)}"
    return state.unfinished


def run(tree: Tree, why: str, summary: str, expected: float | None, write: Callable[[], set[Input]]) -> None:
    """Runs a configure and notes its inputs. `write` calls `start_clean` and `settle`, and returns them."""
    state, start = tree.state, time.time()
    state.configured, state.unfinished = None, "the last one did not finish"
    tree.save()
    tree.events.progress([Activity("configure", start, expected)])
    try:
        _check_downloads(tree)
        read = write()
    except BuildkitError:
        tree.events.say("configure", f"failed  ({why})")
        raise
    finally:
        tree.events.progress([])
        seal_downloads(tree)

    read |= set(map(FileContent, tree.overlay.adopt_rewritten()))
    taken = tree.fingerprints.take_after_step(read, start)
    state.configured = taken | tree.git_answers() | tree.fingerprints.settings
    state.summary, state.unfinished = summary, ""
    tree.save()
    tree.events.say("configure", f"{units.duration(tree.timeline.add('configure', '', start))}  ({why})")


def start_clean(tree: Tree) -> None:
    """Stashes all that builds have left. After a configure that failed, its stash stays, and what it made goes."""
    work, is_first = tree.work, not tree.work.stash.exists()
    left = [f"{work.build}/{name}" for name in os.listdir(work.build) if name not in _STAYING]
    for path in [*left, str(work.deps), *tree.additions()]:
        if not is_first:
            files.remove_tree(path)
        elif os.path.lexists(path):
            _move(path, _in_stash(tree, path))
    work.stash.mkdir(exist_ok=True)
    tree.overlay.restore_rewritten(tree.project.checkout, tree.fingerprints.snapshot)


def settle(tree: Tree, outputs: Iterable[str] = ()) -> None:
    """Once build.ninja is written: notes the configure's files, and brings back what earlier builds made.

    `outputs` are those of commands that have run already. They are not the configure's.
    """
    # With an object go its receipt, and whatever else the compiler wrote beside it.
    built = tuple(path.removesuffix("o") if path.endswith(".o") else path for path in outputs)
    paths = {path for path in tree.listing() if not path.startswith(built)}
    paths |= {str(tree.overlay.path(name)) for name in tree.overlay.adopt_rewritten()}
    _unstash(tree, Graph.read(tree.folder), paths - _hipified(tree))


def _hipified(tree: Tree) -> set[str]:
    return {path for known in tree.state.translations.values() for path in known.paths()}


def _unstash(tree: Tree, graph: Graph, configured: Iterable[str]) -> None:
    """Brings back objects, hipify's files, and the files of custom commands that are still the same."""
    state, artifacts = tree.state, tree.artifacts
    before, generated = artifacts.configured(), artifacts.generated()
    commands = {edge.name: edge.command_digest for edge in graph.edges() if edge.is_custom}
    same = {name for name, made_by in state.made.items() if commands.get(name) == made_by.command}
    artifacts.note_configure(configured, generated)
    differing = {path for path, _ in before.items() ^ artifacts.configured().items()}
    # A command may read what CMake wrote without saying so.
    if not all(_CMAKES_OWN.search(path.removeprefix(str(tree.work.path))) for path in differing):
        same = set()
    while lost := same & {name for each in generated.values() if not same.issuperset(each) for name in each}:
        same -= lost
    state.made = {name: state.made[name] for name in same}

    paths = [path for path, makers in generated.items() if same.issuperset(makers)]
    artifacts.note_configure(artifacts.configured(), paths)
    paths += (f"{tree.folder}/{name}" for name in _NINJAS)
    paths += (path for known in state.translations.values() for path in known.paths())
    for edge in graph.edges():
        if edge.is_compile:
            # With its receipt, and whatever else the compiler wrote beside it.
            stem = os.path.splitext(graph.absolute(edge.name))[0]
            place = _in_stash(tree, stem)
            paths += (stem + path[len(place) :] for path in glob.glob(f"{glob.escape(place)}.*"))
    for path in paths:
        place = _in_stash(tree, path)
        if os.path.isdir(place) and not os.path.islink(place):
            os.makedirs(path, exist_ok=True)
        elif os.path.lexists(place) and not os.path.lexists(path):
            _move(place, path)
    files.remove_tree(tree.work.stash)


def _in_stash(tree: Tree, path: str) -> str:
    return f"{tree.work.stash}/{path.removeprefix(str(tree.work.path)).lstrip('/')}"


def _move(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.rename(source, target)


def _check_downloads(tree: Tree) -> None:
    """Removes the kept downloads that are damaged or were never finished."""
    sealed: dict[str, str] = cachefile.load(tree.work.fetched / _DOWNLOADS_INDEX) or {}
    for entry in _downloads(tree):
        if sealed.get(entry.name) != _digest(tree, entry):
            files.remove_tree(entry)
            if entry.name in sealed:
                tree.events.say("repaired", f"the kept download {entry.name} was damaged: fetching it again")


def seal_downloads(tree: Tree) -> None:
    """Notes what the kept downloads hold. Each is named NAME-KEY, and the oldest of a name go."""
    sealed: dict[str, str] = {}
    for entry in sorted(_downloads(tree), key=lambda entry: -entry.stat().st_mtime):
        newer = sum(other.rpartition("-")[0] == entry.name.rpartition("-")[0] for other in sealed)
        if newer >= _VERSIONS_KEPT or entry.suffix == ".part":
            files.remove_tree(entry)
        else:
            sealed[entry.name] = _digest(tree, entry)
    if sealed:
        cachefile.save(tree.work.fetched / _DOWNLOADS_INDEX, sealed)


def _downloads(tree: Tree) -> list[Path]:
    return [entry for entry in tree.work.fetched.glob("*") if entry.name != _DOWNLOADS_INDEX]


def _digest(tree: Tree, entry: Path) -> str:
    root = len(str(entry))
    return digests.of_names(f"{path[root:]} {tree.digests.file(path)}" for path in files.below(entry))

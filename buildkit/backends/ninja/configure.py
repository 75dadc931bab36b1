"""When a configure has to run, and what goes around it so that it runs as if for the first time."""

import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from buildkit.backends.ninja.graph import Graph
from buildkit.backends.ninja.tree import Tree, listing
from buildkit.base import cachefile, digests, files, units
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Activity
from buildkit.model.inputs import ACCELERATE, FileContent, Input, describe

# MERGED Moves all that earlier builds left out of a configure's sight, and afterwards brings back what still counts.
# MERGED
# MERGED A project may test for anything that it once made, so only an empty tree gives what a clean build would.
# MERGED


_STAYING = ("buildkit.state", "buildkit.written", "buildkit-ninja")
_NINJAS = (".ninja_log", ".ninja_deps")
# No custom command reads these, and they differ after almost any configure.
_CMAKES_OWN = re.compile(
    r"/(CMakeFiles|\.cmake|\.git|[^/]*-subbuild|[^/]*-tmp)(/|$)"
    r"|/(build\.ninja|CMakeCache\.txt|compile_commands\.json|cmake_install\.cmake)$"
)


def _move_aside(tree: Tree) -> None:
    """After a configure that failed, what was set aside for it stays, and what it made goes."""
    work, is_first = tree.project.work, not tree.project.work.aside.exists()
    left = [f"{work.build}/{name}" for name in os.listdir(work.build) if name not in _STAYING]
    for path in [*left, str(work.deps), *tree.overlay.additions(tree.fingerprints.snapshot)]:
        if not is_first:
            files.remove_tree(path)
        elif os.path.lexists(path):
            _move(path, _place(tree, path))
    work.aside.mkdir(exist_ok=True)


def _bring_back(tree: Tree, graph: Graph, made: Iterable[str]) -> None:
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


# MERGED Guards the copies of downloads, by which a configure that starts from nothing needs no network.
# MERGED
# MERGED `git_wrapper` makes those of `git clone`, and each backend those of its own ways to fetch.
# MERGED


_INDEX = "index"
_VERSIONS_KEPT = 3


def check_downloads(tree: Tree) -> None:
    """Removes the copies that are damaged or were never finished."""
    folder = tree.project.work.fetched
    sealed: dict[str, str] = cachefile.load(folder / _INDEX) or {}
    for entry in _entries(folder):
        if sealed.get(entry.name) != _digest(tree, entry):
            files.remove_tree(entry)
            if entry.name in sealed:
                tree.events.say("repaired", f"the kept download {entry.name} was damaged: fetching it again")


def seal_downloads(tree: Tree) -> None:
    """Notes what the copies hold. Each is named NAME-KEY, and the oldest of a name go."""
    folder, sealed = tree.project.work.fetched, dict[str, str]()
    for entry in sorted(_entries(folder), key=lambda entry: -entry.stat().st_mtime):
        name = entry.name.rpartition("-")[0]
        if (
            sum(other.rpartition("-")[0] == name for other in sealed) >= _VERSIONS_KEPT
            or entry.suffix == ".part"
        ):
            files.remove_tree(entry)
        else:
            sealed[entry.name] = _digest(tree, entry)
    if sealed:
        cachefile.save(folder / _INDEX, sealed)


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.glob("*") if entry.name != _INDEX]


def _digest(tree: Tree, entry: Path) -> str:
    root = len(str(entry))
    return digests.of_names(f"{path[root:]} {tree.digests.file(path)}" for path in files.below(entry))


def cause(tree: Tree, summary: str) -> str:
    """Empty if it need not run. `summary` stands for what buildkit itself tells it. This changes nothing."""
    state = tree.state
    if state.configured is None:
        return state.unfinished or "the build tree is new"
    changes = tree.fingerprints.changes(state.configured, settings=True)
    if changed := describe(change for change in changes if change.input != ACCELERATE):
        return f"changed: {some(changed, 3)}"
    if state.summary != summary:
        return "buildkit's tools or folders have changed"
    if tree.written.is_lost or tree.project.work.aside.exists():
        return "the list of what it wrote is damaged"
    if damaged := list(tree.written.damaged(tree.written.configured().keys() - _hipified(tree))):
        return f"not as it wrote them: {some((Path(path).name for path in damaged), 3)}"
    return state.unfinished


def run(
    tree: Tree, reason: str, summary: str, expected: float | None, write: Callable[[], set[Input]]
) -> None:
    """`write` calls `start_clean` and `settle`, and returns what it looked at. It took `expected` seconds before."""
    state, start = tree.state, time.time()
    state.configured, state.unfinished = None, "the last one did not finish"
    tree.save()
    tree.events.progress([Activity("configure", start, expected)])
    try:
        check_downloads(tree)
        read = write()
    except BuildkitError:
        tree.events.say("configure", f"failed  ({reason})")
        raise
    finally:
        tree.events.progress([])
        seal_downloads(tree)

    read |= set(map(FileContent, tree.overlay.adopt_rewritten()))
    state.configured = (
        tree.fingerprints.take_after_step(read, start) | tree.git_answers() | tree.fingerprints.settings
    )
    state.summary, state.unfinished = summary, ""
    tree.save()
    tree.events.say("configure", f"{units.duration(tree.timeline.add('configure', '', start))}  ({reason})")


def start_clean(tree: Tree) -> None:
    _move_aside(tree)
    tree.overlay.restore_rewritten(tree.project.checkout, tree.fingerprints.snapshot)


def settle(tree: Tree, outputs: Iterable[str] = ()) -> None:
    """Once build.ninja is written: notes the configure's files, and brings back what earlier builds made.

    `outputs` are those of commands that have run already. They are not the configure's.
    """
    made = listing(tree.project.work, tree.folder, tree.overlay.additions(tree.fingerprints.snapshot))
    # With an object go its receipt, and whatever else the compiler wrote beside it.
    built = tuple(path.removesuffix("o") if path.endswith(".o") else path for path in outputs)
    paths = {path for path in made if not path.startswith(built)}
    paths |= {str(tree.overlay.path(name)) for name in tree.overlay.adopt_rewritten()}
    _bring_back(tree, Graph.read(tree.folder), paths - _hipified(tree))


def _hipified(tree: Tree) -> set[str]:
    return {path for known in tree.state.translations.values() for path in known.paths()}

"""When a configure has to run, and what goes around it so that it runs as if for the first time."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from buildkit.backends.ninja import aside, kept_downloads, written
from buildkit.backends.ninja.graph import Graph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import units
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Activity
from buildkit.model.inputs import ACCELERATE, FileContent, Input, describe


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
        kept_downloads.check(tree)
        read = write()
    except BuildkitError:
        tree.events.say("configure", f"failed  ({reason})")
        raise
    finally:
        tree.events.progress([])
        kept_downloads.seal(tree)

    read |= set(map(FileContent, tree.overlay.adopt_rewritten()))
    state.configured = (
        tree.fingerprints.take_after_step(read, start) | tree.git_answers() | tree.fingerprints.settings
    )
    state.summary, state.unfinished = summary, ""
    tree.save()
    tree.events.say("configure", f"{units.duration(tree.timeline.add('configure', '', start))}  ({reason})")


def start_clean(tree: Tree) -> None:
    aside.clear(tree)
    tree.overlay.restore_rewritten(tree.project.checkout, tree.fingerprints.snapshot)


def settle(tree: Tree, outputs: Iterable[str] = ()) -> None:
    """Once build.ninja is written: notes the configure's files, and brings back what earlier builds made.

    `outputs` are those of commands that have run already. They are not the configure's.
    """
    made = written.listing(tree.project.work, tree.folder, tree.overlay.additions(tree.fingerprints.snapshot))
    # With an object go its receipt, and whatever else the compiler wrote beside it.
    built = tuple(path.removesuffix("o") if path.endswith(".o") else path for path in outputs)
    paths = {path for path in made if not path.startswith(built)}
    paths |= {str(tree.overlay.path(name)) for name in tree.overlay.adopt_rewritten()}
    aside.bring_back(tree, Graph.read(tree.folder), paths - _hipified(tree))


def _hipified(tree: Tree) -> set[str]:
    return {path for known in tree.state.translations.values() for path in known.paths()}

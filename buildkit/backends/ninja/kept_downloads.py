"""Guards the copies of downloads, by which a configure that starts from nothing needs no network.

`git_wrapper` makes those of `git clone`, and each backend those of its own ways to fetch.
"""

from pathlib import Path

from buildkit.backends.ninja.tree import Tree
from buildkit.base import cachefile, digests, files

_INDEX = "index"
_VERSIONS_KEPT = 3


def check(tree: Tree) -> None:
    """Removes the copies that are damaged or were never finished."""
    folder = tree.project.work.fetched
    sealed: dict[str, str] = cachefile.load(folder / _INDEX) or {}
    for entry in _entries(folder):
        if sealed.get(entry.name) != _digest(tree, entry):
            files.remove_tree(entry)
            if entry.name in sealed:
                tree.events.say("repaired", f"the kept download {entry.name} was damaged: fetching it again")


def seal(tree: Tree) -> None:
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

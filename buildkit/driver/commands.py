"""What links and custom commands read. They have no receipts, and declare only part of it."""

import os
import re
from collections.abc import Iterable

from buildkit.base import files
from buildkit.driver import ninja, objects, reads
from buildkit.driver.manifest import Edge, Manifest
from buildkit.driver.tree import Tree
from buildkit.model.inputs import Inputs

_COMMAND_TEXT = ("COMMAND", "LINK_FLAGS", "LINK_LIBRARIES", "LINK_PATH", "PRE_LINK", "POST_BUILD")
_LINK_LIST = re.compile(r"--dependency-file=(\S+\.link\.d)")


def drop_stale(tree: Tree, edges: Iterable[Edge]) -> None:
    for edge in edges:
        read = tree.state.made.get(edge.outputs[0])
        if read is None or tree.prints.changes(Inputs(read)):
            objects.drop(tree, [edge])


def note(
    tree: Tree, manifest: Manifest, edges: Iterable[Edge], result: ninja.Result, observed: Iterable[str] = ()
) -> None:
    """Remembers the inputs of those commands that have just run. `observed` are keys that any may have read."""
    for edge in edges:
        if edge.outputs[0] in result.ran:
            paths = (path for path in _inputs(tree, manifest, edge) if not manifest.makes(path))
            keys = tree.keys_for(paths) | set(observed)
            keys |= reads.named_variables(tree.project, keys)
            tree.state.made[edge.outputs[0]] = tree.fingerprint(keys, read_since=result.started)
    tree.save()


def _inputs(tree: Tree, manifest: Manifest, edge: Edge) -> set[str]:
    words = edge.words(*_COMMAND_TEXT)
    named = [*edge.inputs, *(part for word in words for part in re.split(r"[,=]|^-T|^@", word))]
    if "deps" in edge.variables or "DEP_FILE" in edge.variables:
        named += ninja.discovered_inputs(tree, edge.outputs[0])
    if (listed := _LINK_LIST.search(" ".join(words))) and (tree.folder / listed[1]).exists():
        # One path a line. Linkers disagree on whether a space is escaped.
        lines = files.read_text(tree.folder / listed[1]).splitlines()
        named += (line.removesuffix("\\").strip().replace("\\ ", " ") for line in lines)
    found = {path for path in map(manifest.absolute, named) if os.path.isfile(path)}
    # A library that appears in a search folder would be linked in place of a later one.
    return found | {f"{manifest.absolute(word[2:])}/" for word in words if word.startswith("-L")}

"""Decides by content which objects are stale. Ninja goes by times, and by the files that it was told of."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from buildkit.compile import receipt
from buildkit.compile.receipt import Receipt
from buildkit.driver.manifest import Edge
from buildkit.driver.origins import Origins
from buildkit.driver.tree import Tree

_METHODS = {"off": ("plain",), "exact": ("plain", "exact"), "kernels": ("plain", "exact", "kernels")}


def drop_stale(tree: Tree, edges: Iterable[Edge], just_made: Container[str]) -> dict[str, Receipt]:
    """Deletes each object that a compile now might not give, and returns the receipts of the others.

    One whose inputs are not all known is good only for the run that has `just_made` it.
    """
    present: dict[str, str] = {}
    exists: dict[str, bool] = {}

    def holds(found: Receipt) -> bool:
        present.update((path, tree.known.file(path)) for path in found.reads.keys() - present.keys())
        exists.update((path, os.path.lexists(path)) for path in set(found.absent) - exists.keys())
        unchanged = all(present[path] == digest for path, digest in found.reads.items())
        return unchanged and not any(exists[path] for path in found.absent)

    current = {}
    for edge in edges:
        output = tree.folder / edge.outputs[0]
        found = receipt.load(output)
        allowed = found and found.method in _METHODS[tree.project.config.accelerate]
        if found and found.incomplete and edge.outputs[0] not in just_made:
            allowed = False
        if found and allowed and tree.known.file(output) == found.object_digest and holds(found):
            current[edge.outputs[0]] = found
        else:
            output.unlink(missing_ok=True)
    return current


def inputs(tree: Tree, found: Receipt, origins: Origins) -> dict[str, str]:
    """What a compile read, in terms of the checkout, and the folders in which a new file could shadow it."""
    folders = {os.path.join(os.path.dirname(path), "") for path in found.absent}
    keys = {origins.key(path) for path in (*found.reads, *folders)} - {None}
    return {key: found.reads.get(key) or tree.prints.of(key) for key in keys if key}


def drop_accelerated(tree: Tree, edges: Iterable[Edge]) -> None:
    for edge in edges:
        if (found := receipt.load(tree.folder / edge.outputs[0])) and found.method != "plain":
            drop(tree, [edge])


def drop(tree: Tree, edges: Iterable[Edge]) -> None:
    for edge in edges:
        for output in edge.outputs:
            if not (path := Path(tree.folder, output)).is_dir():
                path.unlink(missing_ok=True)

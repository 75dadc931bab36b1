"""One digest for an object and all that it was compiled from. A confirmation is tied to it."""

import os

from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests
from buildkit.compile.receipt import Receipt
from buildkit.project import environment


def of_object(tree: Tree, graph: Graph, edge: Edge, found: Receipt) -> str:
    """The same in every work dir."""
    parts = [
        found.object_digest,
        *graph.rule_text(edge.rule),
        *map(" ".join, edge.variables.items()),
        *map(" ".join, found.reads.items()),
        *(f"${name} {value}" for name, value in environment.affecting_code(tree.project).items()),
    ]
    work = str(tree.project.work.path)
    real = os.path.realpath(work)
    return digests.of_names("\0".join(parts).replace(real, "").replace(work, "").split("\0"))

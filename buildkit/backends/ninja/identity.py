"""One digest for an object and all that it was compiled from. A confirmation is tied to it."""

import os
import re

from buildkit.backends.ninja.graph import Edge
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files
from buildkit.compile.receipt import Receipt


def of_object(tree: Tree, edge: Edge, found: Receipt) -> str:
    """The same in every work dir."""
    rules = files.read_text(tree.folder / "CMakeFiles/rules.ninja")
    parts = [
        found.object_digest,
        *re.findall(rf"^rule {re.escape(edge.rule)}\n((?:  .*\n)*)", rules, re.MULTILINE),
        *(f"{name} {value}" for name, value in edge.variables.items()),
        *(f"{path} {digest}" for path, digest in found.reads.items()),
        # The variables that reach the compiler.
        *(f"{key} {digest}" for key, digest in tree.fingerprints.settings.items() if key.startswith("=$")),
    ]
    work = str(tree.project.work.path)
    real = os.path.realpath(work)
    return digests.of_names(part.replace(real, "").replace(work, "") for part in parts)

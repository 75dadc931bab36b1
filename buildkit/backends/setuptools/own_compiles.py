"""The compiles that a setup.py really ran, by itself or through another build tool."""

import os
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.ninja import objects
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files, process
from buildkit.compile import receipt
from buildkit.model.inputs import Input


class OwnCompiles(NamedTuple):
    # Access times do not show the headers outside the checkout.
    read: set[Input]
    # The objects that did not go through the shim, as with a hand-written Makefile.
    unseen: list[str]


def find(tree: Tree) -> OwnCompiles:
    """Once the placeholders are gone."""
    paths = [*files.below(tree.folder), *tree.overlay.additions(tree.fingerprints.snapshot)]
    made = {path: receipt.load(Path(path)) for path in paths if path.endswith(".o")}
    seen = {os.path.basename(path) for path, found in made.items() if found and not found.incomplete}
    unseen = {os.path.basename(path) for path, found in made.items() if not found or found.incomplete}
    for archive in (path for path in paths if path.endswith(".a")):
        unseen |= set(process.run(["ar", "t", archive], env=tree.env).stdout.splitlines()) - seen
    read = set(objects.inputs(tree, filter(None, made.values())).digests)
    return OwnCompiles(read, sorted(unseen))

"""Spares a draft its link when only device code has changed: that goes into an earlier link's library.

Linking against torch takes a second. The library also keeps its addresses, so its host code is not read again.
A build never takes such a library, as it is not what `TreeState.made` says that its link gave.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from buildkit.backends.ninja import commands
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.tree import LastRun, Tree
from buildkit.base import elf, files

# For each library. The oldest stay, as the first is the build's.
_MOST_KEPT = 3


def keep(tree: Tree, graph: Graph, edges: Sequence[Edge]) -> None:
    """Keeps the files of the links among these commands, which must be as they were at their last run."""
    for edge in _plain_links(graph, edges):
        made, kept = tree.state.made.get(edge.name), tree.state.earlier_links.setdefault(edge.name, [])
        if made and made not in kept and not commands.stale(tree, [edge]):
            kept[_MOST_KEPT - 1 :] = [made]
            tree.work.linked.mkdir(exist_ok=True)
            for path, digest in made.files.items():
                with contextlib.suppress(OSError):
                    os.link(path, tree.work.linked / digest)
            _delete_the_rest(tree)


def forget(tree: Tree) -> None:
    tree.state.earlier_links = {}
    _delete_the_rest(tree)


def may_serve(tree: Tree, graph: Graph, edges: Sequence[Edge]) -> bool:
    links = _plain_links(graph, edges)
    return bool(links) and all(tree.state.earlier_links.get(edge.name) for edge in links)


def serve(tree: Tree, graph: Graph, edges: Sequence[Edge]) -> list[str]:
    """Writes the libraries of the links among these commands. Returns their names, or none if one must be run."""
    links = _plain_links(graph, edges)
    found = [_from_an_earlier_link(tree, graph, edge) for edge in links]
    if not all(found):
        return []
    for edge, (earlier, patches) in zip(links, filter(None, found), strict=True):
        output = graph.absolute(edge.name)
        tree.state.made[edge.name] = earlier
        tree.save()
        with files.replacing(Path(output), executable=True) as stream:
            stream.write(files.read(tree.work.linked / earlier.files[output]))
            for offset, code in patches.items():
                stream.seek(offset)
                stream.write(code)
    return [edge.name for edge in links]


def _plain_links(graph: Graph, edges: Sequence[Edge]) -> list[Edge]:
    """All but the generators, if each is a link that does nothing else and that no other needs."""
    links = [edge for edge in edges if not edge.is_custom]
    outputs = graph.outputs_of(links)

    def is_plain(edge: Edge) -> bool:
        stands_alone = outputs.isdisjoint(map(graph.absolute, edge.inputs))
        has_more_to_do = set(edge.words("PRE_LINK", "POST_BUILD")) - {":"} or edge.outputs[1:]
        return edge.is_link and stands_alone and not has_more_to_do

    return links if all(map(is_plain, links)) else []


def _from_an_earlier_link(tree: Tree, graph: Graph, edge: Edge) -> tuple[LastRun, dict[int, bytes]] | None:
    from buildkit.binary import splice  # A rebuild has no use for it.

    output = graph.absolute(edge.name)
    for earlier in tree.state.earlier_links[edge.name]:
        if earlier.command != edge.command_digest or tree.fingerprints.changes(earlier.read):
            continue
        copies = {path: tree.work.linked / digest for path, digest in earlier.files.items()}
        changed = [path for path in copies if path != output and tree.digests.file(path) != copies[path].name]
        if any(tree.digests.file(copies[path]) != copies[path].name for path in (output, *changed)):
            continue
        with contextlib.suppress(OSError, elf.Malformed):
            patches = splice.patches(copies[output], [(copies[path], Path(path)) for path in changed])
            if patches is not None:
                return earlier, patches
    return None


def _delete_the_rest(tree: Tree) -> None:
    links = (each for kept in tree.state.earlier_links.values() for each in kept)
    needed = {digest for each in links for digest in each.files.values()}
    for path in tree.work.linked.glob("*"):
        if path.name not in needed:
            files.remove(path)
    tree.save()

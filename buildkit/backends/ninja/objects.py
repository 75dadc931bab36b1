"""Decides by content which objects are stale. Ninja goes by times, and by the files that it was told of."""

import functools
import itertools
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from buildkit.backends.ninja.graph import Edge, Graph, LogEntry
from buildkit.backends.ninja.tree import Tree
from buildkit.base import debug, digests, files
from buildkit.model.draft import Instances
from buildkit.model.inputs import Digested, Input, Inputs
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.project import environment
from buildkit.shim import receipt
from buildkit.shim.receipt import Part, Receipt

_Digest = Callable[[str], str]
_Exists = Callable[[str], bool]
_TICK_NS = 1_000_000
_METHODS = {"off": ("plain",), "exact": ("plain", "exact"), "kernels": ("plain", "exact", "kernels")}


def drop_stale(tree: Tree, graph: Graph, edges: Iterable[Edge], fresh: Container[str]) -> dict[str, Receipt]:
    """Deletes each object that a compile now might not give, and returns the receipts of the others.

    One whose inputs are not all known is good only while it is `fresh`: in the run that has made it.
    """
    digest, exists = functools.cache(tree.digests.file), functools.cache(os.path.lexists)
    current = {}
    for edge in edges:
        name, output = edge.name, tree.folder / edge.name
        if (found := receipt.load(output)) is None:
            reason = "it has no receipt"
        else:
            reason = "" if name in fresh else found.incomplete
            reason = reason or why_stale(tree, graph, edge, found, digest, exists)
        if found and not reason:
            current[name] = found
        else:
            debug.say(f"{name} is to be compiled: {reason}")
            files.remove_tree(output)
    return current


def why_stale(tree: Tree, graph: Graph, edge: Edge, found: Receipt, digest: _Digest, exists: _Exists) -> str:
    """Why a compile now might give another object, or empty. The two functions say how its inputs stand."""
    is_plain = tree.name(graph.source_of(edge)) in tree.plain_sources
    accelerate = "off" if is_plain else tree.project.config.accelerate
    is_wanted_draft = found.method == "draft" and tree.is_for_a_draft and accelerate != "off"
    if not (found.method in _METHODS[accelerate] or is_wanted_draft):
        return f"it was made by `{found.method}`"
    if found.part and not (tree.instances and _has_all(found.part, tree.instances)):
        return "it lacks code that is needed now"
    if tree.digests.file(tree.folder / edge.name) != found.object_digest:
        return "it is not what was compiled"
    differs = map(operator.ne, map(digest, found.reads), found.reads.values())
    changed = (f"{path} has changed" for path in itertools.compress(found.reads, differs))
    appeared = (f"{path} has appeared" for path in filter(exists, found.absent))
    unread = (path for path in graph.declared(edge) if path not in found.reads)
    declared = (f"{path} is declared" for path in unread if os.path.isfile(path))
    return next(itertools.chain(changed, appeared, declared), "")


def _has_all(part: Part, needed: Instances) -> bool:
    return needed.symbols.isdisjoint(part.left_out) and (part.has_host or not needed.with_host)


def changed_files(tree: Tree, output: Path | str, found: Receipt, below: str = "") -> list[str]:
    """A compile's files that are no longer as its receipt says: its object, and its inputs `below` a folder."""
    held = {path: digest for path, digest in found.reads.items() if path.startswith(below)}
    held[str(output)] = found.object_digest
    appeared = [path for path in found.absent if path.startswith(below) and os.path.lexists(path)]
    return [path for path, digest in held.items() if tree.digests.file(path) != digest] + appeared


def backdate(tree: Tree, paths: Iterable[str], run: LogEntry) -> None:
    """Dates files before a command's last run, so that Ninja skips it. They must hold what they held then."""
    for path in paths:
        if path.startswith(tree.work_prefix) and os.path.isfile(path):
            status = os.stat(path)
            if status.st_mtime_ns > run.mtime > 0:
                os.utime(path, ns=(status.st_atime_ns, run.mtime - _TICK_NS))


def inputs(tree: Tree, receipts: Iterable[Receipt]) -> Inputs:
    """What compiles read, in terms of the checkout, and the folders in which a new file could shadow it."""
    # Sources share most of their thousands of headers, so each path is looked at once.
    by_path: dict[str, int] = defaultdict(int)
    recorded: dict[str, str] = {}

    @functools.cache
    def watched_for(absent: str) -> tuple[str, ...]:
        folder, _, name = absent.rpartition("/")
        # A folder's digest stands for its sources, and an ignored file of another kind is not among them.
        is_data = absent.startswith(tree.work_prefix) and "." in name and not name.endswith(SOURCE_SUFFIXES)
        return (f"{folder}/", absent) if is_data else (f"{folder}/",)

    for number, found in enumerate(receipts):
        recorded |= found.reads
        bit = 1 << number
        for path in itertools.chain(found.reads, *set(map(watched_for, found.absent))):
            by_path[path] |= bit
    readers: dict[Input, int] = defaultdict(int)
    read: Digested = {}
    for path, units in by_path.items():
        if each := tree.origin(path):
            readers[each] |= units
            read[each] = recorded.get(each.path) or tree.fingerprints.of(each)
    return Inputs(read, dict(readers))


def drop(tree: Tree, edges: Iterable[Edge]) -> None:
    """Deletes outputs so that Ninja runs these commands. It spares the checkout's files if another will do."""
    overlay, own = tree.work.overlay, tree.fingerprints.snapshot.files
    for edge in edges:
        paths = [Path(os.path.normpath(tree.folder / output)) for output in edge.outputs]
        for path in [path for path in paths if files.relative_to(str(path), overlay) not in own] or paths:
            if not path.is_dir():
                path.unlink(missing_ok=True)


def identity_of(tree: Tree, graph: Graph, edge: Edge, found: Receipt) -> str:
    """One digest for an object and all that it was compiled from, the same in every work dir."""
    parts = [
        found.object_digest,
        *(text for rule, text in graph.rules if rule == edge.rule),
        *map(" ".join, edge.variables.items()),
        *map(" ".join, found.reads.items()),
        *(f"${name} {value}" for name, value in environment.affecting_code(tree.project).items()),
    ]
    work = str(tree.work.path)
    real = os.path.realpath(work)
    return digests.of_names("\0".join(parts).replace(real, "").replace(work, "").split("\0"))

"""What a build would run in the tree as it is, by the tests that the build itself makes. It changes nothing."""

import os
from collections.abc import Collection

from buildkit.backends.ninja import commands, ninja_log, objects
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.tree import Tree
from buildkit.base import stats
from buildkit.base.digests import ABSENT
from buildkit.compile import receipt
from buildkit.model.inputs import Input


def sources_to_compile(
    tree: Tree, graph: Graph, edges: list[Edge], plain_sources: Collection[str]
) -> list[str]:
    origins, log = Origins(tree), ninja_log.read(tree.folder)
    regenerated = commands.stale(tree, [edge for edge in edges if edge.is_generator])
    doubtful = set(tree.written.generated()) if regenerated else set()
    after_sync = _AfterSync(tree, origins)

    def is_stale(edge: Edge, source: str) -> bool:
        found, entry = receipt.load(tree.folder / edge.outputs[0]), log.get(edge.outputs[0])
        if not (found and entry) or found.incomplete or (source in plain_sources and found.method != "plain"):
            return True
        if objects.why_stale(tree, graph, edge, found, after_sync.digest, after_sync.exists):
            return True
        # Ninja goes by time, and a file outside the work dir is not ours to backdate.
        outside = (
            tree.digests.seen.note(path) for path in found.reads if not path.startswith(after_sync.work)
        )
        is_newer = any(signature and stats.unpack(signature).mtime_ns > entry.mtime for signature in outside)
        return is_newer or not doubtful.isdisjoint(found.reads)

    units = ((edge, origins.name(graph.source_of(edge))) for edge in edges if edge.is_compile)
    return [source for edge, source in units if is_stale(edge, source)]


class _AfterSync:
    """The work dir's files as they will be once the overlay is synced and hipify has run."""

    def __init__(self, tree: Tree, origins: Origins) -> None:
        self._tree, self._origins = tree, origins
        self.work = f"{tree.project.work.path}/"
        self._written = tree.written.configured().keys() | tree.written.generated().keys()
        self._translated = {
            f"{known.output_folder}/{name}": pair
            for known in tree.state.translations.values()
            for name, pair in known.digests.items()
        }

    def digest(self, path: str) -> str:
        if not (origin := self._made_from(path)):
            return self._tree.digests.file(path)
        now = self._tree.fingerprints.of(origin)
        result, source = self._translated.get(path, (now, now))
        return result if source == now else ""

    def exists(self, path: str) -> bool:
        if not (origin := self._made_from(path)):
            return os.path.lexists(path)
        return self._tree.fingerprints.of(origin) != ABSENT

    def _made_from(self, path: str) -> Input | None:
        """The checkout's file that it is made from."""
        if not path.startswith(self.work) or self._written & {path, self._origins.in_overlay(path)}:
            return None
        return self._origins.input_at(path)

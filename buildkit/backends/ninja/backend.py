"""All of a backend that follows from a Ninja file. A build system adds how that is written, and what is installed."""

import abc
import contextlib
import dataclasses
import functools
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.backends.api import Attempt, BuildContext, Built, Forecast, PlainObject
from buildkit.backends.ninja import commands, hipify, objects, origins, plain_compiles, runner, scheduler
from buildkit.backends.ninja.graph import Edge, Graph, read_log
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.scheduler import Scheduler
from buildkit.backends.ninja.tree import Tree
from buildkit.base import priority, process, stats
from buildkit.base.digests import ABSENT
from buildkit.base.errors import UsageError, suggest
from buildkit.model.inputs import Digested, Input
from buildkit.model.record import Compile
from buildkit.project import jobs
from buildkit.shim import receipt, settings

# MERGED What a build would run in the tree as it is, by the tests that the build itself makes. It changes nothing.


def _sources_to_compile(
    tree: Tree, graph: Graph, edges: list[Edge], plain_sources: Collection[str]
) -> list[str]:
    origins, log = Origins(tree), read_log(tree.folder)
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


# MERGED Tells how each command fared in a build that went on after errors.


def _outcomes(tree: Tree, graph: Graph, edges: list[Edge], run: runner.NinjaRun | None) -> list[Attempt]:
    """`run` is the Ninja call that failed, if one did."""
    failures, origins = _by_first_output(graph, run) if run else {}, Origins(tree)

    def outcome(edge: Edge) -> Attempt:
        failed, command = failures.get(edge.outputs[0]), []
        if failed and edge.is_compile:
            command = shlex.split(failed.command.replace(edge.variables["LAUNCHER"].strip(), "", 1))
        return Attempt(
            source=origins.name(graph.source_of(edge)) if edge.is_compile else "",
            text=Path(origins.in_overlay(graph.source_of(edge))) if edge.is_compile else None,
            object=tree.folder / edge.outputs[0],
            is_generator=edge.is_custom,
            built=not any(each.outputs[0] in failures for each in graph.edges_for(edge.outputs[:1])),
            output=failed.lines if failed else None,
            command=command,
        )

    return list(map(outcome, edges))


def _by_first_output(graph: Graph, run: runner.NinjaRun) -> dict[str, runner.FailedCommand]:
    if not all(failed.outputs for failed in run.failures):
        raise runner.failure(run, "compile")
    # Ninja joins the outputs with spaces, which a path may hold too.
    return {
        first: failed
        for failed in run.failures
        for words in [failed.outputs.split(" ")]
        for count in range(1, len(words) + 1)
        if graph.makes(first := " ".join(words[:count]))
    }


# MERGED Has the shim make the headers that drafts of a build tree's sources would need, and compile nothing.


_POLL_S = 0.02


def _make_draft_headers(
    tree: Tree, edges: Mapping[str, Edge], jobs: int, must_stop: Callable[[], object]
) -> Iterator[str]:
    """`edges` are by source. Yields each source that is done, beginning with the one that was compiled last."""

    def compiled_at(source: str) -> float:
        with contextlib.suppress(OSError):
            return os.path.getmtime(tree.folder / edges[source].outputs[0])
        return time.time()  # It is the one that failed.

    commands = runner.commands(tree, list(edges.values()))
    waiting = sorted(edges, key=compiled_at)
    running: dict[str, subprocess.Popen[str]] = {}
    quiet = subprocess.DEVNULL
    env = tree.env | {settings.ONLY_HEADERS: "1"}
    with contextlib.ExitStack() as stack:
        while (waiting or running) and not must_stop():
            while waiting and len(running) < jobs:
                source = waiting.pop()
                line = f"exec nice -n {priority.LOWEST} {commands[edges[source].outputs[0]]}"
                started = process.started(
                    ["sh", "-c", line], cwd=tree.folder, env=env, stdout=quiet, stderr=quiet
                )
                running[source] = stack.enter_context(started)
            time.sleep(_POLL_S)
            for source in [source for source, child in running.items() if child.poll() is not None]:
                del running[source]
                yield source


class Staged(NamedTuple):
    # By their paths in the package.
    files: dict[str, Path]
    # What the install itself read.
    read: Digested


class NinjaBackend(abc.ABC):
    def __init__(self, context: BuildContext) -> None:
        self.context, self.tree = context, Tree(context)
        # The translated files that came out different in this run, each with its source.
        self._hipified: dict[str, str] = {}

    @abc.abstractmethod
    def why_configure(self) -> str:
        """Empty if build.ninja is still what a clean configure would write. This changes nothing."""

    def translate_again(self) -> str:
        """Makes again what the configure made from the sources. Returns why it has to run after all, if so."""
        return ""

    @abc.abstractmethod
    def write_graph(self, reason: str) -> None:
        """Writes build.ninja, with each compile behind the shim, and notes what that read in `tree.state`."""

    @abc.abstractmethod
    def targets(self) -> dict[str, str]: ...

    @abc.abstractmethod
    def default_targets(self) -> list[str]: ...

    @abc.abstractmethod
    def why_no_code_for(self, archs: list[str]) -> tuple[str, str]: ...

    @abc.abstractmethod
    def time_configure(self, sources: Path, build: Path) -> float: ...

    @abc.abstractmethod
    def goals(self, target: str) -> list[str]:
        """What Ninja must make for it."""

    @abc.abstractmethod
    def stage(self, target: str) -> Staged:
        """Puts its files, and nothing older, into a folder of their own."""

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph.read(self.tree.folder)

    def forecast(self, target: str) -> Forecast:
        if not self.tree.overlay.is_usable():
            return Forecast("the build tree is new", None)
        if (cause := self.why_configure()) or target not in self.targets():
            return Forecast(cause, None)
        edges, plain = self._edges(target), self.context.plain_sources
        return Forecast("", _sources_to_compile(self.tree, self.graph, edges, plain))

    def configure(self) -> None:
        tree = self.tree
        tree.prepare()
        self._install_shim()
        reason = self.why_configure() or self.translate_again()
        tree.require_nothing_left_out()
        if reason:
            self.write_graph(reason)
            tree.require_nothing_left_out()
        self.graph.derive(self._shim_settings.jobs, self._scheduler.expected_seconds)

    def compiles(self, target: str) -> dict[str, list[str]]:
        archs: dict[str, list[str]] = {}
        for edge in self._edges(target):
            if edge.is_compile:
                archs.setdefault(self._scheduler.source_of(edge), []).extend(
                    edge.archs(self.tree.project.preset)
                )
        return archs

    def uses_torch(self) -> bool:
        torch = self.tree.project.python.torch
        return torch is not None and torch.folder in self.graph.text

    def build(self, targets: list[str]) -> None:
        if failed := self._make([goal for name in targets for goal in self._goals(name)]):
            raise runner.failure(failed, "compile", shown=True)

    def precompile(
        self, targets: list[str], but: Collection[str], must_stop: Callable[[], object]
    ) -> Iterator[str]:
        if self.tree.folder.is_dir() and self.tree.state.configured is not None:
            edges = (edge for name in targets for edge in self._edges(name) if edge.is_compile)
            by_source = {self._scheduler.source_of(edge): edge for edge in edges}
            wanted = {source: edge for source, edge in by_source.items() if source not in but}
            yield from _make_draft_headers(self.tree, wanted, self._shim_settings.jobs, must_stop)

    def outputs(self, target: str) -> Built:
        files, installing = self.stage(target)
        built = self._done(self._edges(target)).as_built(files, installing, self.context.costs)
        self.tree.require_nothing_left_out()
        return built

    def attempt(self, targets: list[str]) -> dict[str, list[Attempt]]:
        run = self._make([goal for name in targets for goal in self._goals(name)], keep_going=True)
        return {name: _outcomes(self.tree, self.graph, self._edges(name), run) for name in targets}

    def attempt_source(self, target: str, source: str) -> Attempt:
        edge = self._compile_of(target, source)
        run = self._make(edge.outputs[:1], keep_going=True)
        (outcome,) = _outcomes(self.tree, self.graph, [edge], run)
        if run and outcome.output is None:
            raise runner.failure(run, "compile")
        return outcome

    def preprocessed(self, target: str, source: str) -> bytes | None:
        return plain_compiles.preprocessed(self.tree, self._compile_of(target, source))

    def compile_plainly(self, units: Sequence[Compile]) -> Generator[PlainObject, None, None]:
        tree = self.tree
        if tree.folder.is_dir() and (held := plain_compiles.held(tree, units)):
            # An accelerated compile says nothing of a plain one's memory.
            yield from plain_compiles.run(
                tree, held, jobs.choose(tree.project, jobs.capacity(), 0, tree.events)
            )

    def remake(self, units: Sequence[Compile]) -> None:
        if failed := self._make([unit.object for unit in units if self.graph.makes(unit.object)]):
            raise runner.failure(failed, "compile", shown=True)

    def _goals(self, target: str) -> list[str]:
        if target not in (known := self.targets()):
            raise UsageError(
                "unknown-target", f"the project installs no target '{target}'", suggest(target, known)
            )
        return self.goals(target)

    def _edges(self, target: str) -> list[Edge]:
        return self.graph.edges_for(self._goals(target))

    def _compile_of(self, target: str, source: str) -> Edge:
        return next(
            edge
            for edge in self._edges(target)
            if edge.is_compile and self._scheduler.source_of(edge) == source
        )

    def _done(self, edges: list[Edge]) -> scheduler.Done:
        return scheduler.Done(
            self.tree, self.graph, self._scheduler, edges, self._scheduler.receipts, self._hipified
        )

    def _forget_graph(self) -> None:
        for name in ("graph", "_scheduler"):
            self.__dict__.pop(name, None)

    def _install_shim(self, **changes: Any) -> None:
        settings.install(self.tree.project.work.tools, dataclasses.replace(self._shim_settings, **changes))

    def _make(self, goals: list[str], *, keep_going: bool = False) -> runner.NinjaRun | None:
        """hipify, compile and link. Returns the Ninja call that failed, if one did."""
        tree, edges = self.tree, self.graph.edges_for(goals)
        if self.context.force:
            old = (edge for edge in edges if edge.outputs[0] not in self._scheduler.ran)
            objects.drop(tree, [edge for edge in old if not edge.is_hipify])
        for edge in edges:
            if edge.is_hipify:
                self._hipified |= hipify.run(tree, edge)
        self._done(edges).say_hipified()
        self._tell_the_shim([edge for edge in edges if edge.is_compile], self._drafts(edges))
        origins.write_compile_commands(tree, Origins(tree))
        return self._scheduler.run(goals, keep_going=keep_going) if goals else None

    def _drafts(self, edges: list[Edge]) -> list[str]:
        """The objects that may take shortcuts. A build could keep what a generator wrote, so none that one needs."""
        if not self.tree.is_for_a_draft:
            return []
        generators = [edge.outputs[0] for edge in edges if edge.is_generator]
        needed = {edge.outputs[0] for edge in self.graph.edges_for(generators)}
        outputs = (edge.outputs[0] for edge in edges if edge.is_compile)
        return [self.graph.absolute(output) for output in outputs if output not in needed]

    def _tell_the_shim(self, edges: list[Edge], drafts: list[str]) -> None:
        """After hipify, which tells the source that each compiled file came from."""
        graph = self.graph
        plain = [edge for edge in edges if self._scheduler.source_of(edge) in self.context.plain_sources]
        declared = {
            graph.absolute(edge.outputs[0]): paths for edge in edges if (paths := graph.declared(edge))
        }
        if plain or declared or drafts:
            sources = list(map(graph.source_of, plain))
            self._install_shim(plain_sources=sources, declared=declared, drafts=drafts)
            objects.drop_accelerated(self.tree, plain)

    @functools.cached_property
    def _shim_settings(self) -> settings.Settings:
        context, project = self.context, self.context.project
        count = jobs.choose(project, jobs.capacity(), context.costs.peak_bytes, context.events)
        work, accelerate = project.work, project.config.accelerate
        return settings.Settings(
            str(work.path), str(work.cache), project.toolchain.ccache, accelerate, count, context.force
        )

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.tree, self.graph, self._shim_settings.jobs, self.context.costs.seconds)

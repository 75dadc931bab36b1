"""All of a backend that follows from a Ninja file. A build system adds how that is written, and what is installed."""

import abc
import dataclasses
import functools
import itertools
import os
import shlex
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.backends.api import Attempt, Backend, BuildContext, Built, Forecast, PlainObject
from buildkit.backends.ninja import commands, compiles, earlier_links, hipify, objects, runner
from buildkit.backends.ninja.graph import Edge, Graph, read_log
from buildkit.backends.ninja.scheduler import Scheduler, Subgraph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import stats
from buildkit.base.digests import ABSENT
from buildkit.base.errors import UsageError, some, suggest
from buildkit.model.inputs import Digested, Input, Inputs
from buildkit.model.record import Compile
from buildkit.project import jobs
from buildkit.shim import receipt, settings
from buildkit.shim.receipt import Part


class Staged(NamedTuple):
    # By their paths in the package.
    files: dict[str, Path]
    # What the install itself read.
    read: Digested


class NinjaBackend(Backend):
    def __init__(self, context: BuildContext) -> None:
        self.context, self.tree = context, Tree(context)
        # The translated files that came out different in this run, each with its source.
        self._hipified: dict[str, str] = {}

    @abc.abstractmethod
    def why_configure(self) -> str:
        """Why build.ninja may not be what a clean configure would write, or empty. This changes nothing."""

    def translate_again(self) -> str:
        """Makes again what the configure made from the sources. Returns why it has to run after all, if so."""
        return ""

    @abc.abstractmethod
    def write_graph(self, reason: str) -> None:
        """Writes build.ninja, with each compile behind the shim, and notes what that read in `tree.state`."""

    @abc.abstractmethod
    def goals(self, target: str) -> list[str]:
        """What Ninja must make for the target."""

    @abc.abstractmethod
    def stage(self, target: str) -> Staged:
        """Puts the target's files, and nothing older, into a folder of their own."""

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph.read(self.tree.folder)

    def forecast(self, target: str) -> Forecast:
        if not self.tree.overlay.is_usable():
            return Forecast("the build tree is new", None)
        cause = self.why_configure()
        if cause or target not in self.targets():
            return Forecast(cause, None)
        return Forecast("", self._sources_to_compile(self._edges(target)))

    def configure(self) -> None:
        tree = self.tree
        tree.prepare()
        self._install_shim()
        reason = self.why_configure() or self.translate_again()
        tree.require_nothing_left_out()
        if reason:
            earlier_links.forget(tree)
            self.write_graph(reason)
            tree.require_nothing_left_out()
        self._derive_graph()

    def compiles(self, target: str) -> dict[str, list[str]]:
        archs: dict[str, list[str]] = {}
        for source, edge in self._units(target):
            archs.setdefault(source, []).extend(edge.archs(self.tree.project.preset))
        return archs

    def uses_torch(self) -> bool:
        # By its folder's name, since the build may reach it through a link.
        return bool(self.tree.project.python.torch) and "/torch/" in self.graph.text

    def build(self, targets: list[str]) -> None:
        self._make_or_raise([goal for name in targets for goal in self._goals(name)])

    def precompile(
        self, targets: list[str], but: Collection[str], must_stop: Callable[[], object]
    ) -> Iterator[str]:
        if self.tree.folder.is_dir() and self.tree.state.configured is not None:
            units = (unit for name in targets for unit in self._units(name))
            wanted = {source: edge for source, edge in units if source not in but}
            self._install_shim()
            yield from compiles.make_draft_headers(self.tree, wanted, self._shim_settings.jobs, must_stop)

    def outputs(self, target: str) -> Built:
        files, installing = self.stage(target)
        tree, edges, receipts = self.tree, self._edges(target), self._scheduler.receipts
        units = [edge for edge in edges if edge.is_compile]
        read = {path for edge in units for path in receipts[edge.name].reads}
        assert tree.state.configured
        by_commands = Subgraph(self.graph, edges, receipts).inputs(tree)
        everything = tree.state.configured | installing | tree.fingerprints.settings | by_commands.digests
        ran = self._scheduler.ran.keys() | self._scheduler.spliced
        if not tree.is_for_a_draft:  # Drafts are now held against this build.
            earlier_links.forget(tree)
        built = Built(
            files=files,
            inputs=Inputs(everything, by_commands.readers),
            compiles=list(map(self._evidence, units)),
            hipified=sorted(tree.name(path) for path in self._hipified if path in read),
            hipify_untouched=sorted(self._untouched_by_hipify(units)),
            linked=any(edge.is_link and edge.name in ran for edge in edges),
            parts=self._parts(units),
        )
        tree.require_nothing_left_out()
        return built

    def device_objects(self, target: str) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for source, edge in self._units(target):
            if edge.archs(self.tree.project.preset):
                found.setdefault(source, []).append(self.tree.folder / edge.name)
        return found

    def build_objects(self, target: str, sources: Collection[str]) -> tuple[list[Compile], list[Part]]:
        units = [edge for source, edge in self._units(target) if source in sources]
        self._make_or_raise([edge.name for edge in units])
        return list(map(self._evidence, units)), self._parts(units)

    def attempt(self, targets: list[str]) -> dict[str, list[Attempt]]:
        run = self._make([goal for name in targets for goal in self._goals(name)], keep_going=True)
        return {name: self._outcomes(self._edges(name), run) for name in targets}

    def attempt_source(self, target: str, source: str) -> Attempt:
        edge = self._compile_of(target, source)
        run = self._make([edge.name], keep_going=True)
        (outcome,) = self._outcomes([edge], run)
        if run and outcome.output is None:
            raise runner.failure(run, "compile")
        return outcome

    def preprocessed(self, target: str, source: str) -> bytes | None:
        return compiles.preprocessed(self.tree, self._compile_of(target, source))

    def compile_plainly(self, units: Sequence[Compile]) -> Generator[PlainObject, None, None]:
        return compiles.compile_plainly(self.tree, units)

    def remake(self, units: Sequence[Compile]) -> None:
        self._make_or_raise([unit.object for unit in units if self.graph.makes(unit.object)])

    def _goals(self, target: str) -> list[str]:
        if target not in self.targets():
            hint = suggest(target, self.targets())
            raise UsageError("unknown-target", f"the project installs no target '{target}'", hint)
        return self.goals(target)

    def _edges(self, target: str) -> list[Edge]:
        return self.graph.edges_for(self._goals(target))

    def _units(self, target: str) -> Iterator[tuple[str, Edge]]:
        """The target's compiles, as pairs of the source's name and the command."""
        return ((self._scheduler.source_of(edge), edge) for edge in self._edges(target) if edge.is_compile)

    def _compile_of(self, target: str, source: str) -> Edge:
        return next(edge for name, edge in self._units(target) if name == source)

    def _parts(self, units: list[Edge]) -> list[Part]:
        return [part for edge in units if (part := self._scheduler.receipts[edge.name].part)]

    def _derive_graph(self) -> None:
        self.graph.derive(self._shim_settings.jobs, self._scheduler.expected_seconds)

    def _forget_graph(self) -> None:
        for name in ("graph", "_scheduler"):
            self.__dict__.pop(name, None)

    def _install_shim(self, **changes: Any) -> None:
        settings.install(self.tree.work.tools, dataclasses.replace(self._shim_settings, **changes))

    def _make_or_raise(self, goals: list[str]) -> None:
        if failed := self._make(goals):
            raise runner.failure(failed, "compile", shown=True)

    def _make(self, goals: list[str], *, keep_going: bool = False) -> runner.NinjaRun | None:
        """Runs hipify, the compiles and the links. Returns the Ninja call that failed, if one did."""
        tree, edges = self.tree, self.graph.edges_for(goals)
        if self.context.force:
            old = (edge for edge in edges if edge.name not in self._scheduler.ran)
            objects.drop(tree, [edge for edge in old if not edge.is_hipify])
        for edge in edges:
            if edge.is_hipify:
                self._hipified |= hipify.run(tree, edge)
        units = [edge for edge in edges if edge.is_compile]
        self._say_hipified(units)
        self._tell_the_shim(units, self._drafts(edges))
        compiles.write_for_editors(tree)
        return self._scheduler.run(goals, keep_going=keep_going) if goals else None

    def _drafts(self, edges: list[Edge]) -> list[str]:
        """The objects that may take shortcuts: none that a generator needs, as a build could keep what it wrote."""
        if not self.tree.is_for_a_draft:
            return []
        generators = [edge.name for edge in edges if edge.is_generator]
        needed = {edge.name for edge in self.graph.edges_for(generators)}
        outputs = (edge.name for edge in edges if edge.is_compile)
        return [self.graph.absolute(output) for output in outputs if output not in needed]

    def _tell_the_shim(self, edges: list[Edge], drafts: list[str]) -> None:
        """Gives the shim what it needs to know of each compile. Only after hipify is each one's source known."""
        graph, tree = self.graph, self.tree
        plain = [path for path in map(graph.source_of, edges) if tree.name(path) in tree.plain_sources]
        declared = {graph.absolute(edge.name): paths for edge in edges if (paths := graph.declared(edge))}
        if plain or declared or drafts:
            self._install_shim(plain_sources=plain, declared=declared, drafts=drafts)

    def _say_hipified(self, units: list[Edge]) -> None:
        untouched = self._untouched_by_hipify(units)
        if untouched or self._hipified:
            done = some(f"{Path(source).name} → {Path(path).name}" for path, source in self._hipified.items())
            rest = f"({some(map(os.path.basename, untouched))} untouched)" if untouched else ""
            self.tree.events.say("hipify", "   ".join(filter(None, [done, rest])))

    def _untouched_by_hipify(self, units: list[Edge]) -> list[str]:
        known = self.tree.state.translations.values()
        same = {f"{each.output_folder}/{name}" for each in known for name in each.generated}
        same -= self._hipified.keys()
        return [self.tree.name(source) for source in map(self.graph.source_of, units) if source in same]

    def _evidence(self, edge: Edge) -> Compile:
        source, found = self._scheduler.source_of(edge), self._scheduler.receipts[edge.name]
        real, accelerated, costs = found.outcome == "compiled", found.method != "plain", self.context.costs
        return Compile(
            source=source,
            outcome=found.outcome if edge.name in self._scheduler.ran else "untouched",
            method=found.method,
            archs=edge.archs(self.tree.project.preset),
            seconds=round(found.seconds if real else costs.seconds.get(source, 0), 2),
            peak_bytes=found.peak_bytes if real else costs.peak_bytes,
            object=edge.name if accelerated else "",
            identity=objects.identity_of(self.tree, self.graph, edge, found) if accelerated else "",
            incomplete=found.incomplete,
        )

    def _outcomes(self, edges: list[Edge], run: runner.NinjaRun | None) -> list[Attempt]:
        """How each command fared in a build that went on after errors. `run` is the call that failed, if any."""
        tree, graph, failures = self.tree, self.graph, {}
        if run and not all(each.outputs for each in run.failures):
            raise runner.failure(run, "compile")
        for each in run.failures if run else ():
            # Ninja joins the outputs with spaces, which a path may hold too.
            starts = itertools.accumulate(each.outputs.split(" "), "{} {}".format)
            failures.update(dict.fromkeys(filter(graph.makes, starts), each))

        def outcome(edge: Edge) -> Attempt:
            failed, command = failures.get(edge.name), []
            if failed and edge.is_compile:
                command = shlex.split(failed.command.replace(edge.variables["LAUNCHER"].strip(), "", 1))
            return Attempt(
                source=tree.name(graph.source_of(edge)) if edge.is_compile else "",
                text=Path(tree.in_overlay(graph.source_of(edge))) if edge.is_compile else None,
                object=tree.folder / edge.name,
                is_generator=edge.is_custom,
                built=not any(each.name in failures for each in graph.edges_for([edge.name])),
                output=failed.lines if failed else None,
                command=command,
            )

        return list(map(outcome, edges))

    def _sources_to_compile(self, edges: list[Edge]) -> list[str]:
        """What a build would compile, by the tests that the build itself makes. This changes nothing."""
        tree, log = self.tree, read_log(self.tree.folder)
        regenerated = commands.stale(tree, [edge for edge in edges if edge.is_generator])
        doubtful = set(tree.artifacts.generated()) if regenerated else set()
        artifacts = tree.artifacts.configured().keys() | tree.artifacts.generated().keys()
        known = tree.state.translations.values()
        translated = {f"{t.output_folder}/{name}": pair for t in known for name, pair in t.digests.items()}

        def made_from(path: str) -> Input | None:
            is_copy = path.startswith(tree.work_prefix) and not artifacts & {path, tree.in_overlay(path)}
            return tree.origin(path) if is_copy else None

        # These two see the work dir as it will be once the overlay is synced and hipify has run.
        def digest(path: str) -> str:
            if not (origin := made_from(path)):
                return tree.digests.file(path)
            now = tree.fingerprints.of(origin)
            result, source = translated.get(path, (now, now))
            return result if source == now else ""

        def exists(path: str) -> bool:
            origin = made_from(path)
            return tree.fingerprints.of(origin) != ABSENT if origin else os.path.lexists(path)

        def is_stale(edge: Edge) -> bool:
            found, entry = receipt.load(tree.folder / edge.name), log.get(edge.name)
            if not (found and entry) or found.incomplete:
                return True
            if objects.why_stale(tree, self.graph, edge, found, digest, exists):
                return True
            # Ninja goes by time, and a file outside the work dir is not ours to backdate.
            outside = (path for path in found.reads if not path.startswith(tree.work_prefix))
            signatures = filter(None, map(tree.digests.seen.note, outside))
            is_newer = any(stats.unpack(signature).mtime_ns > entry.mtime for signature in signatures)
            return is_newer or not doubtful.isdisjoint(found.reads)

        return [tree.name(self.graph.source_of(edge)) for edge in edges if edge.is_compile and is_stale(edge)]

    @functools.cached_property
    def _shim_settings(self) -> settings.Settings:
        context, project = self.context, self.context.project
        count = jobs.choose(project, jobs.capacity(), context.costs.peak_bytes, context.events)
        work, cache, ccache = str(project.work.path), str(project.work.cache), project.toolchain.ccache
        found = settings.Settings(work, cache, ccache, project.config.accelerate, count, context.force)
        if not (needed := context.instances):
            return found
        found = dataclasses.replace(found, instances=sorted(needed.symbols), needs_host=needed.with_host)
        return dataclasses.replace(
            found, launched=sorted(needed.launched), parking=needed.parking, owner=os.getpid()
        )

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.tree, self.graph, self._shim_settings.jobs, self.context.costs.seconds)

"""Runs a target's commands through Ninja until nothing in them is stale, and says what happens."""

import contextlib
import functools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.accelerate import diagnostics
from buildkit.backends.ninja import commands, configure, earlier_links, hipify, objects, runner
from buildkit.backends.ninja.graph import Edge, Graph, LogEntry, read_log
from buildkit.backends.ninja.tree import Listing, Tree
from buildkit.base import units
from buildkit.base.errors import Failure
from buildkit.base.events import Activity
from buildkit.model.inputs import Inputs
from buildkit.shim import receipt
from buildkit.shim.receipt import Receipt

_MOST_ROUNDS = 4
_POLL_S = 0.2
_OF_A_TARGET = re.compile(r"/CMakeFiles/[^/]+\.(dir(/|$)|link\.d$)")


class Scheduler:
    def __init__(self, tree: Tree, graph: Graph, jobs: int, expected: Mapping[str, float]) -> None:
        self._tree, self._graph, self._jobs = tree, graph, jobs
        self._expected = expected  # The seconds that each source took before.
        self._units: dict[str, Edge] = {}
        self._has_shown_error = False
        self._errors = runner.ShownErrors()
        self.ran: dict[str, LogEntry] = {}
        # The links that did not have to run, as device code was put into an earlier result.
        self.spliced: set[str] = set()
        self.receipts: dict[str, Receipt] = {}

    def source_of(self, edge: Edge) -> str:
        return self._tree.name(self._graph.source_of(edge))

    def expected_seconds(self, edge: Edge) -> float:
        """How long its compile will take. One that was never compiled may be the longest."""
        # A draft is mostly front end, of which a build's time says little.
        if self._tree.is_for_a_draft and (last := self._log_at_start.get(edge.name)):
            return (last.end - last.start) / 1000
        return self._expected.get(self.source_of(edge), math.inf)

    @functools.cached_property
    def _log_at_start(self) -> dict[str, LogEntry]:
        return read_log(self._tree.folder)

    def run(self, targets: list[str], *, keep_going: bool = False) -> runner.NinjaRun | None:
        """Builds these targets. Returns the Ninja call that failed, if one did."""
        tree = self._tree
        edges = [edge for edge in self._graph.edges_for(targets) if not edge.is_hipify]
        self._units = {edge.name: edge for edge in edges if edge.is_compile}
        others = [edge for edge in edges if not edge.is_compile]
        commands.drop_stale(tree, self._graph, others)
        self._keep_links(others)
        current = objects.drop_stale(tree, self._graph, self._units.values(), self.ran)
        if any(edge.is_generator for edge in others):
            result = self._generate(others, keep_going)
            if result.failures and not keep_going:
                return result
            current = objects.drop_stale(tree, self._graph, self._units.values(), self.ran)
        log = read_log(tree.folder)
        for name in current.keys() & log.keys():
            objects.backdate(tree, current[name].reads, log[name])
        for _ in range(_MOST_ROUNDS):
            result = self._compile_and_link(targets, others, keep_going)
            if not result.failures:
                # A build looks at all its objects again, in case a header changed while others compiled.
                kept = current.keys() - self.ran.keys() if tree.is_for_a_draft else set()
                doubtful = (edge for name, edge in self._units.items() if name not in kept)
                self.receipts = {name: current[name] for name in kept}
                self.receipts |= objects.drop_stale(tree, self._graph, doubtful, self.ran)
                if len(self.receipts) == len(self._units):
                    self._keep_links(others)
                    return None
            elif not all(receipt.was_unsettled(tree.folder / failed.outputs) for failed in result.failures):
                return result
        stale = [self.source_of(edge) for output, edge in self._units.items() if output not in self.receipts]
        hint = "Wait until whatever writes to its headers or its compiler has finished, and run again."
        raise Failure("unsettled", f"what {', '.join(stale)} reads kept changing during the build", hint)

    def _compile_and_link(self, targets: list[str], others: list[Edge], keep_going: bool) -> runner.NinjaRun:
        tree, graph = self._tree, self._graph
        if tree.instances and earlier_links.may_serve(tree, graph, others):
            result = self._ninja(list(self._units), keep_going)
            spliced = [] if result.failures else earlier_links.serve(tree, graph, others)
            self.spliced.update(spliced)
            if result.failures or spliced:
                return result
        result = self._ninja(targets, keep_going)
        commands.note(tree, graph, [edge for edge in others if not edge.is_custom], result)
        return result

    def _keep_links(self, others: list[Edge]) -> None:
        if self._tree.instances:
            earlier_links.keep(self._tree, self._graph, others)

    def _generate(self, others: list[Edge], keep_going: bool) -> runner.NinjaRun:
        """Runs the generators in a call of their own, so that their files are there before Ninja looks."""
        tree, names = self._tree, [edge.name for edge in others if edge.is_generator]
        before = self._listing()
        tree.state.unfinished = "a custom command did not finish"
        tree.save()
        watched = commands.watch_reads(tree)
        result = self._ninja(names, keep_going)
        observed = commands.with_left_out(watched.reads())
        spans = {name: result.span(name) for name in names if name in result.ran or result.failures}
        tree.artifacts.note_commands(before, self._listing(), spans)
        configure.seal_downloads(tree)
        tree.state.unfinished = ""
        tree.fingerprints.take(observed if result.failures else ())
        commands.note(tree, self._graph, others, result, observed)
        return result

    def _listing(self) -> Listing:
        """The tree's files but for what compiles and links write: a generator may need a program that is built."""
        edges = [edge for edge in self._graph.edges() if not edge.is_custom and edge.rule != "phony"]
        built, found = self._graph.outputs_of(edges), self._tree.listing()
        return {path: found[path] for path in found if path not in built and not _OF_A_TARGET.search(path)}

    def _ninja(self, targets: list[str], keep_going: bool) -> runner.NinjaRun:
        tree = self._tree
        with self._progress(show_first_error=not keep_going):
            result = runner.run(tree, targets, self._jobs, keep_going, self._finished, self._show)
        self.ran |= result.ran
        for edge in self._graph.edges_for(targets):
            if (entry := result.ran.get(edge.name)) and not edge.is_hipify:
                label = "compile" if edge.is_compile else "generate" if edge.is_custom else "link"
                name = self.source_of(edge) if edge.is_compile else os.path.basename(edge.name)
                start, seconds = result.started + entry.start / 1000, (entry.end - entry.start) / 1000
                tree.timeline.add(label, name, start, seconds)
        return result

    def _finished(self, description: str) -> None:
        edge = self._units.get(description.partition(" object ")[2])
        found = edge and receipt.load(self._tree.folder / edge.name)
        if edge and found:
            archs = " ".join(edge.archs(self._tree.project.preset))
            say_compiled(self._tree, found, self.source_of(edge), os.path.basename(edge.inputs[0]), archs)
            if found.remote_error:
                self._tree.events.warn("the remote cache did not answer: building without it")

    def _show(self, line: str) -> None:
        if self._errors.is_new(line):
            self._tree.events.say("", line)

    def _show_early(self, error: str) -> None:
        """Shows an error at once. Ninja holds a compiler's output back until it ends, perhaps a minute later."""
        first, *quoted = map(runner.Locations(self._tree).rewrite, error.splitlines())
        if self._errors.is_new(first):
            self._tree.events.say("failing", first)
            for line in quoted:
                self._show(line)

    @contextlib.contextmanager
    def _progress(self, *, show_first_error: bool) -> Iterator[None]:
        tree, tools = self._tree, self._tree.work.tools
        sources = {self._graph.absolute(output): self.source_of(edge) for output, edge in self._units.items()}
        expected = {} if tree.is_for_a_draft else self._expected  # Those are the times of builds.

        def show() -> None:
            running = [(sources.get(path, Path(path).name), at) for path, at in receipt.running(tools)]
            tree.events.progress([Activity(name, start, expected.get(name)) for name, start in running])
            errors = diagnostics.first_errors(str(tools))
            if errors and show_first_error and not self._has_shown_error:
                self._has_shown_error = True
                self._show_early(errors[0])

        try:
            with polling(show, _POLL_S):
                yield
        finally:
            tree.events.progress([])


class Subgraph(NamedTuple):
    """The commands behind some targets, once they are built."""

    graph: Graph
    edges: list[Edge]
    receipts: dict[str, Receipt]

    def inputs(self, tree: Tree) -> Inputs:
        """All that the commands have read."""
        compiled = objects.inputs(tree, (self.receipts[edge.name] for edge in self.edges if edge.is_compile))
        read = compiled.digests
        for edge in self.edges:
            if edge.is_hipify:
                read |= tree.fingerprints.take(hipify.tools(tree, edge))
            elif made := tree.state.made.get(edge.name):
                read |= made.read
        return Inputs(read, compiled.readers)


def say_compiled(tree: Tree, found: Receipt, source: str, *words: str) -> None:
    cached = found.outcome == "cached"
    text = "  ".join(filter(None, [*words, "from the cache" if cached else units.duration(found.seconds)]))
    tree.events.say("cached" if cached else "compile", text, source=source, method=found.method)
    for note in found.notes:
        tree.events.once("note", note)


@contextlib.contextmanager
def polling(look: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls `look` at this interval, in a thread, while the block runs."""
    is_over = threading.Event()

    def keep_looking() -> None:
        while not is_over.wait(seconds):
            look()

    thread = threading.Thread(target=keep_looking, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()

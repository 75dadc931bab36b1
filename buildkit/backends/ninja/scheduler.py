"""Runs a target's commands through Ninja until nothing in them is stale, and says what happens."""

import contextlib
import functools
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.accelerate import diagnostics
from buildkit.backends.api import Built
from buildkit.backends.ninja import commands, configure, hipify, objects, runner
from buildkit.backends.ninja.graph import Edge, Graph, LogEntry, read_log
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.runner import ShownErrors
from buildkit.backends.ninja.tree import Listing, Tree, listing
from buildkit.base import units
from buildkit.base.errors import Failure, some
from buildkit.base.events import Activity
from buildkit.model.costs import Costs
from buildkit.model.inputs import Digested, Inputs
from buildkit.model.record import Compile
from buildkit.shim import receipt
from buildkit.shim.receipt import Receipt

_MOST_ROUNDS = 4
_POLL_S = 0.2
_OF_A_TARGET = re.compile(r"/CMakeFiles/[^/]+\.(dir(/|$)|link\.d$)")


class Scheduler:
    def __init__(self, tree: Tree, graph: Graph, jobs: int, expected: Mapping[str, float]) -> None:
        """`expected` holds the seconds that each source took before."""
        self._tree = tree
        self._graph = graph
        self._jobs = jobs
        self._expected = expected
        self._origins = Origins(tree)
        self._units: dict[str, Edge] = {}
        self._has_shown_error = False
        self._errors = ShownErrors()
        self.ran: dict[str, LogEntry] = {}
        self.receipts: dict[str, Receipt] = {}

    def source_of(self, edge: Edge) -> str:
        return self._origins.name(self._graph.source_of(edge))

    def expected_seconds(self, edge: Edge) -> float:
        """How long its compile will take. One that was never compiled may be the longest."""
        # A draft is mostly front end, of which a build's time says little.
        if self._tree.is_for_a_draft and (last := self._log_at_start.get(edge.outputs[0])):
            return (last.end - last.start) / 1000
        return self._expected.get(self.source_of(edge), math.inf)

    @functools.cached_property
    def _log_at_start(self) -> dict[str, LogEntry]:
        return read_log(self._tree.folder)

    def run(self, targets: list[str], *, keep_going: bool = False) -> runner.NinjaRun | None:
        """Returns the Ninja call that failed, if one did."""
        tree = self._tree
        edges = [edge for edge in self._graph.edges_for(targets) if not edge.is_hipify]
        self._units = {edge.outputs[0]: edge for edge in edges if edge.is_compile}
        others = [edge for edge in edges if not edge.is_compile]
        commands.drop_stale(tree, self._graph, others)
        current = objects.drop_stale(tree, self._graph, self._units.values(), self.ran)
        if any(edge.is_generator for edge in others):
            if (result := self._generate(others, keep_going)).failures and not keep_going:
                return result
            current = objects.drop_stale(tree, self._graph, self._units.values(), self.ran)
        log = read_log(tree.folder)
        for name in current.keys() & log.keys():
            objects.backdate(tree, current[name].reads, log[name])
        for _ in range(_MOST_ROUNDS):
            result = self._ninja(targets, keep_going)
            commands.note(tree, self._graph, [edge for edge in others if not edge.is_custom], result)
            if not result.failures:
                # A build looks at all its objects again, in case a header changed while others compiled.
                kept = current.keys() - self.ran.keys() if tree.is_for_a_draft else set()
                doubtful = (edge for name, edge in self._units.items() if name not in kept)
                self.receipts = {name: current[name] for name in kept}
                self.receipts |= objects.drop_stale(tree, self._graph, doubtful, self.ran)
                if len(self.receipts) == len(self._units):
                    return None
            elif not all(receipt.was_unsettled(tree.folder / failed.outputs) for failed in result.failures):
                return result
        stale = [self.source_of(edge) for output, edge in self._units.items() if output not in self.receipts]
        hint = "Wait until whatever writes to its headers or its compiler has finished, and run again."
        raise Failure("unsettled", f"what {', '.join(stale)} reads kept changing during the build", hint)

    def _generate(self, others: list[Edge], keep_going: bool) -> runner.NinjaRun:
        """In a call of their own, so that what they write is there before Ninja looks at it."""
        tree, names = self._tree, [edge.outputs[0] for edge in others if edge.is_generator]
        before = self._listing()
        tree.state.unfinished = "a custom command did not finish"
        tree.save()
        watched = commands.watch_reads(tree.project, tree.fingerprints)
        result = self._ninja(names, keep_going)
        observed = commands.with_left_out(watched.reads())
        spans = {name: result.span(name) for name in names if name in result.ran or result.failures}
        tree.written.note_commands(before, self._listing(), spans)
        configure.seal_downloads(tree)
        tree.state.unfinished = ""
        tree.fingerprints.take(observed if result.failures else ())
        commands.note(tree, self._graph, others, result, observed)
        return result

    def _listing(self) -> Listing:
        """Without what compiles and links write: a custom command may need a program that is built."""
        tree, graph = self._tree, self._graph
        built = {
            graph.absolute(path)
            for edge in graph.edges()
            if not edge.is_custom and edge.rule != "phony"
            for path in edge.outputs
        }
        found = listing(tree.project.work, tree.folder, tree.overlay.additions(tree.fingerprints.snapshot))
        return {
            path: status
            for path, status in found.items()
            if path not in built and not _OF_A_TARGET.search(path)
        }

    def _ninja(self, targets: list[str], keep_going: bool) -> runner.NinjaRun:
        tree = self._tree
        with self._progress(show_first_error=not keep_going):
            result = runner.run(
                tree,
                targets,
                jobs=self._jobs,
                keep_going=keep_going,
                on_finished=self._finished,
                on_output=self._show,
            )
        self.ran |= result.ran
        for edge in self._graph.edges_for(targets):
            if (entry := result.ran.get(edge.outputs[0])) and not edge.is_hipify:
                label = "compile" if edge.is_compile else "generate" if edge.is_custom else "link"
                name = self.source_of(edge) if edge.is_compile else os.path.basename(edge.outputs[0])
                tree.timeline.add(
                    label, name, result.started + entry.start / 1000, (entry.end - entry.start) / 1000
                )
        return result

    def _finished(self, description: str) -> None:
        edge = self._units.get(description.partition(" object ")[2])
        found = edge and receipt.load(self._tree.folder / edge.outputs[0])
        if not (edge and found):
            return
        events, source = self._tree.events, self.source_of(edge)
        words = [os.path.basename(edge.inputs[0]), " ".join(edge.archs(self._tree.project.preset))]
        cached = found.outcome == "cached"
        words.append("from the cache" if cached else units.duration(found.seconds))
        events.say(
            "cached" if cached else "compile",
            "  ".join(filter(None, words)),
            source=source,
            method=found.method,
        )
        for note in found.notes:
            events.once("note", note)
        if found.remote_error:
            events.warn("the remote cache did not answer: building without it")

    def _show(self, line: str) -> None:
        if self._errors.is_new(line):
            self._tree.events.say("", line)

    def _show_early(self, error: str) -> None:
        """Ninja holds a compiler's output back until it ends, which can be a minute after its error."""
        first, *quoted = map(Origins(self._tree).rewrite, error.splitlines())
        if self._errors.is_new(first):
            self._tree.events.say("failing", first)
            for line in quoted:
                self._show(line)

    @contextlib.contextmanager
    def _progress(self, *, show_first_error: bool) -> Iterator[None]:
        tree, done = self._tree, threading.Event()
        by_path = {self._graph.absolute(output): self.source_of(edge) for output, edge in self._units.items()}
        expected = {} if tree.is_for_a_draft else self._expected  # Those are the times of builds.

        def show() -> None:
            while not done.wait(_POLL_S):
                running = [
                    (by_path.get(path, Path(path).name), start)
                    for path, start in receipt.running(tree.project.work.tools)
                ]
                tree.events.progress([Activity(name, start, expected.get(name)) for name, start in running])
                errors = diagnostics.first_errors(str(tree.project.work.tools))
                if errors and show_first_error and not self._has_shown_error:
                    self._has_shown_error = True
                    self._show_early(errors[0])

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            tree.events.progress([])


# MERGED What the commands of one target did in this run, and all that they read.


class Done(NamedTuple):
    tree: Tree
    graph: Graph
    scheduler: Scheduler
    edges: list[Edge]
    receipts: dict[str, Receipt]
    # The translated files that came out different, each with its source.
    hipified: dict[str, str]

    def say_hipified(self) -> None:
        if (untouched := self._untouched_by_hipify()) or self.hipified:
            done = some(f"{Path(source).name} → {Path(path).name}" for path, source in self.hipified.items())
            rest = f"({some(map(os.path.basename, untouched))} untouched)" if untouched else ""
            self.tree.events.say("hipify", "   ".join(filter(None, [done, rest])))

    def as_built(self, files: dict[str, Path], installing: Digested, costs: Costs) -> Built:
        units, origins = [edge for edge in self.edges if edge.is_compile], Origins(self.tree)
        read = {path for edge in units for path in self.receipts[edge.outputs[0]].reads}
        assert self.tree.state.configured
        by_commands = self.read()
        everything = (
            self.tree.state.configured | installing | self.tree.fingerprints.settings | by_commands.digests
        )
        return Built(
            files=files,
            inputs=Inputs(everything, by_commands.readers),
            compiles=[self._compile(edge, costs) for edge in units],
            hipified=sorted(origins.name(path) for path in self.hipified if path in read),
            hipify_untouched=sorted(self._untouched_by_hipify()),
            linked=any(edge.is_link and edge.outputs[0] in self.scheduler.ran for edge in self.edges),
        )

    def _untouched_by_hipify(self) -> list[str]:
        translated = {
            f"{known.output_folder}/{name}"
            for known in self.tree.state.translations.values()
            for name in known.generated
        } - self.hipified.keys()
        return [
            self.scheduler.source_of(edge)
            for edge in self.edges
            if edge.is_compile and self.graph.source_of(edge) in translated
        ]

    def _compile(self, edge: Edge, costs: Costs) -> Compile:
        output, source = edge.outputs[0], self.scheduler.source_of(edge)
        found = self.receipts[output]
        real, accelerated = found.outcome == "compiled", found.method != "plain"
        return Compile(
            source=source,
            outcome=found.outcome if output in self.scheduler.ran else "untouched",
            method=found.method,
            archs=edge.archs(self.tree.project.preset),
            seconds=round(found.seconds if real else costs.seconds.get(source, 0), 2),
            peak_bytes=found.peak_bytes if real else costs.peak_bytes,
            object=output if accelerated else "",
            identity=objects.identity_of(self.tree, self.graph, edge, found) if accelerated else "",
            incomplete=found.incomplete,
        )

    def read(self) -> Inputs:
        """What the commands have read."""
        tree = self.tree
        compiled = objects.inputs(
            tree, (self.receipts[edge.outputs[0]] for edge in self.edges if edge.is_compile)
        )
        read = compiled.digests
        for edge in self.edges:
            if edge.is_hipify:
                read |= tree.fingerprints.take(hipify.tools(tree, edge))
            elif made := tree.state.made.get(edge.outputs[0]):
                read |= made.read
        return Inputs(read, compiled.readers)

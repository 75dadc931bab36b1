"""Decides from one run of a project's script whether later edits can be built without it.

They can if each library of the wheel is a copy of what a known command made, all that those commands
read is still as it was, and the script has done nothing with their outputs but copy them.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.ninja import commands, objects
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.scheduler import Subgraph
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.wheel import cmake_calls, steps
from buildkit.backends.wheel.cmake_calls import CMakeCalls
from buildkit.backends.wheel.contents import Entry
from buildkit.backends.wheel.run import Answer, Call, Hipify, script_inputs
from buildkit.backends.wheel.steps import Ended
from buildkit.base import digests, files
from buildkit.model.inputs import Digested, FileContent, Input, SourceNames
from buildkit.shim import receipt
from buildkit.shim.receipt import Receipt


class Run(NamedTuple):
    """One run of the script."""

    tree: Tree
    start: float
    answer: Answer
    steps: list[Ended]
    cmake: CMakeCalls
    # One for each build that the script has asked of CMake.
    builds: list[Subgraph]
    # What the script and CMake's configure asked about; and the overlay's files that any process read.
    read: set[Input]
    accessed: set[Input]

    def edges(self) -> list[Edge]:
        return [edge for build in self.builds for edge in build.edges]

    def built(self) -> set[str]:
        """The outputs of the builds that the script has asked of CMake."""
        return {path for build in self.builds for path in build.graph.outputs_of(build.edges)}

    def receipts(self) -> list[Receipt]:
        """The receipts that its compiles have left, but for those of trials."""
        work, found = self.tree.work, [each.receipt for each in self.steps]
        paths = [*files.below(work.build), *self.tree.additions()]
        found += (receipt.load(Path(path)) for path in paths if path.endswith(".o"))
        real = (each for each in found if each and not each.source.startswith(str(work.script)))
        return list({(each.source, each.object_digest): each for each in real}.values())


class Replay(NamedTuple):
    # What calls for another run of the script, besides what it asked about itself.
    read: set[Input]
    # By their names in the wheel: the files that no known command made; and of the others, where they are
    # after a replay, and what Ninja has to make for each library.
    fixed: set[str]
    places: dict[str, str] = {}  # noqa: RUF012
    goals: dict[str, list[str]] = {}  # noqa: RUF012
    steps: list[Ended] = []  # noqa: RUF012
    hipify: Hipify = Hipify()
    # Why there can be no replay, in words that follow the script's name.
    why_rerun: str = ""
    is_unwatched: bool = False


def install(tree: Tree, calls: list[Call]) -> Digested:
    """Runs the script's calls of `cmake --install` again, into an empty folder. Returns what they read."""
    root = _installed(tree, "")
    files.remove_tree(root)
    return {each: digest for call in calls for each, digest in cmake_calls.install(tree, call, root).items()}


def plan(run: Run, made: dict[str, Entry], libraries: list[str], shipped: set[str]) -> Replay:
    """Plans the replay. `made` are the wheel's files that are no copy of the checkout's; `shipped` are copied."""
    tree, answer = run.tree, run.answer
    own = _Steps(run)
    places = _products(run, own, made)
    fixed = made.keys() - places.keys()
    needed = [] if run.cmake.is_configured else own.behind([made[name].origin for name in places])
    others = [each for each in run.steps if each not in needed]

    # The files whose content the script has seen, or has passed on in a way that a replay would not.
    seen = {*answer.files, *(made[name].origin for name in fixed), *own.paths_read(others)} - {""}
    traced = shipped.union(made[name].origin for name in places)
    seen |= {*answer.copied, *answer.packed.values()} - traced - own.outputs
    seen |= {answer.origins[path] for path in own.paths_read(needed) if path in answer.origins}
    explained = tree.fingerprints.inputs_at([*traced, *own.paths_read(needed), *answer.hipify.results])
    read = script_inputs(tree, answer, seen) | own.inputs(others) | (run.accessed - explained)
    # That an install finds more files, or fewer, changes the wheel in a way that only the script can tell.
    read |= {each for each in run.cmake.read_by_installs if not isinstance(each, FileContent)}

    unwatched = _why_unwatched(run)
    obstacle = unwatched or _why_untraced(run, made, fixed, libraries)
    obstacle = obstacle or _why_changing(run, own, needed, seen, {made[name].origin for name in places})
    translations = {output for source, output in answer.hipify.results.items() if output != source}
    if not obstacle and not seen.isdisjoint(translations):
        obstacle = "goes on to read what hipify has written"
    if obstacle:
        read |= own.inputs(needed) | set(run.cmake.read_by_installs)
        read |= tree.fingerprints.inputs_at(answer.hipify.results)
        read |= {each for build in run.builds for each in build.inputs(tree).digests}
        read |= {SourceNames()} if answer.hipify.calls else set()
        return Replay(read, fixed, why_rerun=obstacle, is_unwatched=bool(unwatched))
    goals = {name: _goals(run, made[name].origin) for name in libraries if name in places}
    return Replay(read, fixed, places, goals, needed, answer.hipify)


class _Steps:
    """The script's own compiles and links."""

    def __init__(self, run: Run) -> None:
        self._tree, self._all = run.tree, run.steps
        self.outputs = {each.step.output for each in run.steps}
        self._graph = Graph(run.tree.folder, steps.ninja_text(run.tree, [each.step for each in run.steps]))

    def behind(self, outputs: list[str]) -> list[Ended]:
        wanted = {self._graph.absolute(edge.name) for edge in self._graph.edges_for(outputs)}
        return [each for each in self._all if each.step.output in wanted]

    def paths_read(self, steps: list[Ended]) -> set[str]:
        compiled = (path for each in steps if each.receipt for path in each.receipt.reads)
        return {*compiled, *(path for each in steps for path in self.linked(each))}

    def inputs(self, steps: list[Ended]) -> set[Input]:
        compiled = objects.inputs(self._tree, filter(None, (each.receipt for each in steps)))
        linked = (path for each in steps for path in self.linked(each))
        return {*compiled.digests, *self._tree.fingerprints.inputs_at(linked)}

    def linked(self, each: Ended) -> set[str]:
        return set() if each.step.source else self._linked_into(each.step.output)

    @functools.cache  # noqa: B019
    def _linked_into(self, output: str) -> set[str]:
        return commands.inputs_of(self._tree, self._graph, self._graph.edges_for([output])[0])


def _products(run: Run, own: _Steps, made: dict[str, Entry]) -> dict[str, str]:
    """The wheel's files that known commands make again, byte for byte: each with where they put it."""
    tree = run.tree
    outputs = own.outputs
    if run.cmake.is_configured:
        outputs = run.built() | tree.artifacts.generated().keys()
        with tree.events.optional("CMake's install could not be repeated"):
            install(tree, run.cmake.installs)
    places = {}
    for name, entry in made.items():
        # The script may have written over an installed file, with what is the same for now.
        if entry.origin and entry.origin not in run.answer.written:
            installed = _installed(tree, entry.origin)
            place = str(installed) if run.cmake.installs and installed.is_file() else entry.origin
            is_known = place != entry.origin or not outputs.isdisjoint([place, os.path.realpath(place)])
            if is_known and os.path.isfile(place) and digests.of_file(place) == entry.digest:
                places[name] = place
    return places


def _why_unwatched(run: Run) -> str:
    if run.answer.programs:
        return f"runs `{run.answer.programs[0][:80]}`, whose inputs buildkit cannot see"
    all_succeeded = len(run.steps) >= len(run.answer.steps) and all(each.is_success for each in run.steps)
    if run.cmake.error or not all_succeeded:
        return "goes on after a command that fails"
    receipts = [each.receipt for each in run.steps if each.step.source]
    receipts += (found for build in run.builds for found in build.receipts.values())
    if not all(found and not found.incomplete for found in receipts):
        return "has a compile of which not all inputs are known"
    return ""


def _why_untraced(run: Run, made: dict[str, Entry], fixed: set[str], libraries: list[str]) -> str:
    """Names a file that no known command made, unless it is the script's own work or was there before."""
    tree = run.tree
    steady = {*run.answer.written, *(tree.artifacts.configured() if run.cmake.is_configured else ())}
    for name in sorted(fixed):
        origin = made[name].origin
        is_from_outside = origin and not origin.startswith(tree.work_prefix)
        is_steady = name not in libraries and (origin in steady or not (origin and run.cmake.is_configured))
        if not (is_from_outside or is_steady):
            return f"makes {name} in a way of its own"
    return ""


def _why_changing(run: Run, own: _Steps, needed: list[Ended], seen: set[str], products: set[str]) -> str:
    tree, replayed = run.tree, [each.step for each in needed]
    outputs = {step.output for step in replayed} | products | run.built()
    outputs |= set(tree.artifacts.generated()) if run.builds else set()
    if used := sorted(seen & outputs):
        return f"uses {os.path.basename(used[0])} after it is built"
    if any("\n" in text for step in replayed for text in (*step.words, *filter(None, step.env.values()))):
        return "has a line break in a command"

    compiled = [(each.step.output, each.receipt) for each in needed if each.receipt]
    for build in run.builds:
        compiled += ((build.graph.absolute(name), found) for name, found in build.receipts.items())
    changed = []
    for output, found in compiled:  # Files outside the work dir are not the script's to change.
        changed += objects.changed_files(tree, output, found, below=tree.work_prefix)
    for each in needed:
        linked = filter(os.path.isfile, own.linked(each) - {each.step.output})
        changed += (path for path in linked if os.stat(path).st_mtime > each.time)
    changed += commands.stale(tree, [edge for edge in run.edges() if not (edge.is_compile or edge.is_hipify)])
    # A second link or compile of one file, or a tool that changes an object.
    makers = [s.output for s in replayed if s.source or s.output.endswith(".o") or "-o" in s.words]
    changed += (output for output in set(makers) if makers.count(output) > 1)
    return f"changes {os.path.basename(changed[0])} between its commands" if changed else ""


def _goals(run: Run, origin: str) -> list[str]:
    if not run.builds:
        return [steps.name_of(run.tree, origin)]
    edges, name = run.edges(), os.path.basename(origin)
    links = {edge.name for edge in edges if edge.is_link and os.path.basename(edge.name) == name}
    generators = [edge.name for edge in edges if edge.is_generator]
    return [*sorted(links), *generators] if links else run.cmake.goals


def _installed(tree: Tree, path: str) -> Path:
    return tree.work.staging / ".installed" / path.lstrip("/")

"""Tells how each command fared in a build that went on after errors."""

import shlex
from pathlib import Path

from buildkit.backends.api import Attempt
from buildkit.backends.ninja import runner
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.tree import Tree


def outcomes(tree: Tree, graph: Graph, edges: list[Edge], run: runner.NinjaRun | None) -> list[Attempt]:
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

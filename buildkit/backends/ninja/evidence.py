"""What the commands of one target did in this run, and all that they read."""

import os
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.api import Built
from buildkit.backends.ninja import hipify, identity, objects
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.scheduler import Scheduler
from buildkit.backends.ninja.tree import Tree
from buildkit.base.errors import some
from buildkit.compile.receipt import Receipt
from buildkit.model.costs import Costs
from buildkit.model.inputs import Digested, Inputs
from buildkit.model.record import Compile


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
            identity=identity.of_object(self.tree, self.graph, edge, found) if accelerated else "",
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

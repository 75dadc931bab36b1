"""From a synced overlay to proven targets: configure, hipify, compile, prove, stage and probe."""

import dataclasses
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.base import units
from buildkit.base.digests import Digests
from buildkit.base.errors import UsageError, some, suggest
from buildkit.base.events import Events
from buildkit.binary import device, elf
from buildkit.compile import settings
from buildkit.driver import configure, editor, evidence, hipify, identity, jobs, ninja, objects, staging
from buildkit.driver.compiles import Compiler
from buildkit.driver.file_api import Component
from buildkit.driver.manifest import Edge, Manifest
from buildkit.driver.origins import Origins
from buildkit.driver.tree import Tree
from buildkit.install import probe
from buildkit.model.inputs import Inputs
from buildkit.model.kernel import Kernel
from buildkit.model.project import Project
from buildkit.model.record import Compile, Evidence
from buildkit.plan.costs import Costs
from buildkit.project.fingerprints import Fingerprints


class Candidate(NamedTuple):
    """A target that was built, and is not yet stored."""

    files: dict[str, Path]
    libraries: list[str]
    inputs: Inputs
    evidence: Evidence
    kernels: tuple[Kernel, ...]


class Builder:
    """Configures when it is made. The overlay must hold the snapshot of `prints`, and the work dir must be locked."""

    def __init__(
        self,
        project: Project,
        prints: Fingerprints,
        known: Digests,
        events: Events,
        costs: Costs,
        *,
        recache: bool = False,
        plain_sources: Collection[str] = (),
    ) -> None:
        """`plain_sources`, by their paths in the checkout, are not accelerated."""
        self.project, self.events, self._costs, self._recache = project, events, costs, recache
        self.tree = Tree(project, prints, known, events)
        self.tree.prepare()
        job_count = jobs.choose(project, jobs.capacity(), costs.peak_bytes, events)
        work, accelerate = project.work, project.config.accelerate
        launch = settings.Settings(
            str(work.path), str(work.cache), project.toolchain.ccache, accelerate, job_count, recache
        )
        self._launch, self._plain_sources = launch, plain_sources
        settings.install(work.tools, launch)
        configure.ensure(self.tree, costs.configure)
        prints.require_none_missed()
        self.manifest = Manifest(work.build)
        self.manifest.derive(job_count)
        hipify.forget_others(self.tree, self.manifest)
        self.origins = Origins(self.tree)
        self.compiler = Compiler(self.tree, self.manifest, job_count, costs.seconds)
        self._hipified: dict[str, str] = {}

    def component(self, name: str) -> Component:
        known = self.tree.state.components
        if name not in known:
            raise UsageError(
                "unknown-target", f"the project installs no target '{name}'", suggest(name, known)
            )
        return known[name]

    def only_target(self) -> str:
        """What to build when nothing is named."""
        known = self.tree.state.components
        if len({component.name for component in known.values()}) != 1:
            hint = f"Name one, or set targets in buildkit.toml. The project has: {', '.join(sorted(known)) or 'none'}."
            raise UsageError("unknown-target", "no target was named", hint)
        return next(iter(known))

    def edges(self, name: str) -> list[Edge]:
        return self.manifest.edges_for(self._goals(name))

    def compile(self, names: list[str], *, keep_going: bool = False) -> ninja.Result | None:
        """hipify, compile and link. Returns the Ninja call that failed, if one did."""
        return self.make([goal for name in names for goal in self._goals(name)], keep_going=keep_going)

    def make(self, goals: list[str], *, keep_going: bool = False) -> ninja.Result | None:
        """The same for Ninja's own targets, such as objects."""
        edges = self.manifest.edges_for(goals)
        if self._recache:
            objects.drop(self.tree, [edge for edge in edges if not edge.is_hipify])
        for edge in edges:
            if edge.is_hipify:
                self._hipified |= hipify.run(self.tree, edge)
        self._say_hipified(edges)
        self._tell_the_shim([edge for edge in edges if edge.is_compile])
        editor.write_compile_commands(self.tree, self.origins)
        return self.compiler.run(goals, keep_going=keep_going) if goals else None

    def build(self, names: list[str], neighbours: Mapping[str, Path] = {}) -> dict[str, Candidate]:
        """`neighbours` are the other files that will be installed, which a library may need to load."""
        project = self.project
        for name in names:
            if archs := self._command_archs(name):
                evidence.require(project, archs, f"the compile commands of {name} have")
        torch = project.python.torch
        with_torch = bool(
            torch and (torch.folder in self.manifest.text or any(map(project.config.ops.get, names)))
        )
        with probe.prober(project, self.events, with_torch=with_torch) as prober:
            if project.config.accelerate != "off":
                prober.warm_up()
            if failed := self.compile(names):
                raise ninja.failure(failed, "compile", shown=True)
            start = time.time()
            staged = {name: staging.stage(self.tree, name, self.component(name)) for name in names}
            everything = {
                **neighbours,
                **{path: file for found in staged.values() for path, file in found.files.items()},
            }
            view = probe.make_view(project, everything, project.work.staging / ".view")
            candidates = {name: self._prove(name, staged[name], prober, view) for name in names}
            self.tree.step("prove", "", start)
        return candidates

    def _goals(self, name: str) -> list[str]:
        return self.manifest.goals(self.component(name))

    def _tell_the_shim(self, edges: list[Edge]) -> None:
        """After hipify, which tells the source that each compiled file came from."""
        absolute = self.manifest.absolute
        plain = [edge for edge in edges if self.compiler.source_of(edge) in self._plain_sources]
        declared = {
            absolute(edge.outputs[0]): paths for edge in edges if (paths := self.manifest.declared(edge))
        }
        if plain or declared:
            paths = [absolute(edge.inputs[0]) for edge in plain]
            launch = dataclasses.replace(self._launch, plain_sources=paths, declared=declared)
            settings.install(self.project.work.tools, launch)
            objects.drop_accelerated(self.tree, plain)

    def _command_archs(self, name: str) -> list[str]:
        found = (evidence.command_archs(self.project, edge) for edge in self.edges(name) if edge.is_compile)
        return sorted({arch for archs in found for arch in archs})

    def _translated_sources(self, edges: list[Edge]) -> list[str]:
        """The generated files that are compiled."""
        generated = {
            f"{known.output_folder}/{name}"
            for known in self.tree.state.translations.values()
            for name in known.generated
        }
        return [
            path
            for edge in edges
            if edge.is_compile and (path := self.manifest.absolute(edge.inputs[0])) in generated
        ]

    def _say_hipified(self, edges: list[Edge]) -> None:
        untouched = [
            self.origins.name(path) for path in self._translated_sources(edges) if path not in self._hipified
        ]
        if self._hipified or untouched:
            done = some(f"{Path(source).name} → {Path(path).name}" for path, source in self._hipified.items())
            rest = f"({some(map(os.path.basename, untouched))} untouched)" if untouched else ""
            self.events.say("hipify", "   ".join(filter(None, [done, rest])))

    def _prove(self, name: str, staged: staging.Staged, prober: probe.Prober, view: Path) -> Candidate:
        files, edges = staged.files, self.edges(name)
        inputs = self._inputs(name, edges, staged.read)
        self.tree.prints.require_none_missed()
        libraries = [path for path, file in files.items() if ".so" in file.suffixes and elf.is_elf(file)]
        libraries.sort(key=lambda path: Path(path).name.partition(".")[0] != name)
        staging.require_same_code(self.tree, self.component(name), [files[path] for path in libraries])
        archs, unproven, kernels = self._prove_archs(name, [files[path] for path in libraries])
        linked = any(edge.outputs[0] in self.compiler.ran for edge in edges if "_LINKER__" in edge.rule)
        for path in libraries:
            shown = " ".join(archs) + (" (unproven)" if unproven else "")
            size = units.size(files[path].stat().st_size)
            self.events.say(
                "link", f"{Path(path).name}  {size}  {shown}{'' if linked else '  (not relinked)'}".rstrip()
            )
        if unproven:
            self.events.warn(f"the arch of {name} is unproven: {unproven}")
        schemas = {op: text for path in libraries for op, text in prober.load(view, path, libraries).items()}
        ops = sorted(schemas)
        probe.require_ops(name, self.project.config.ops.get(name, []), ops)

        units_ = [edge for edge in edges if edge.is_compile]
        read = {path for edge in units_ for path in self.compiler.receipts[edge.outputs[0]].reads}
        proof = Evidence(
            hipified=sorted(self.origins.name(path) for path in self._hipified if path in read),
            hipify_untouched=sorted(
                self.origins.name(path)
                for path in self._translated_sources(edges)
                if path not in self._hipified
            ),
            compiles=[self._compile_evidence(edge) for edge in units_],
            linked=linked,
            archs=archs,
            arch_unproven=unproven,
            ops=ops,
            schemas=schemas,
        )
        return Candidate(files, libraries, inputs, proof, kernels)

    def _prove_archs(
        self, name: str, libraries: list[Path]
    ) -> tuple[list[str], str | None, tuple[Kernel, ...]]:
        commanded = self._command_archs(name)
        found = [device.read(path) for path in libraries]
        unproven = next((code.unreadable for code in found if code.unreadable), None)
        archs = sorted({arch for code in found for arch in code.archs})
        if commanded and not (archs or unproven):
            unproven = "the binary has no section of device code that buildkit knows"
        if archs and not unproven:
            evidence.require(self.project, archs, f"the binary of {name} holds")
        return (
            (commanded if unproven else archs),
            unproven,
            tuple(kernel for code in found for kernel in code.kernels),
        )

    def _compile_evidence(self, edge: Edge) -> Compile:
        found, source = self.compiler.receipts[edge.outputs[0]], self.compiler.source_of(edge)
        real, accelerated = found.outcome == "compiled", found.method != "plain"
        return Compile(
            source=source,
            outcome=found.outcome if edge.outputs[0] in self.compiler.ran else "untouched",
            method=found.method,
            archs=evidence.command_archs(self.project, edge),
            seconds=round(found.seconds if real else self._costs.seconds.get(source, 0), 2),
            peak_bytes=found.peak_bytes if real else self._costs.peak_bytes,
            object=edge.outputs[0] if accelerated else "",
            identity=identity.of_object(self.tree, edge, found) if accelerated else "",
            incomplete=found.incomplete,
        )

    def _inputs(self, name: str, edges: list[Edge], installing: dict[str, str]) -> Inputs:
        tree = self.tree
        assert tree.state.configured
        read, readers = tree.state.configured | installing | tree.prints.settings, dict[str, int]()
        for number, edge in enumerate(edge for edge in edges if edge.is_compile):
            unit = objects.inputs(tree, self.compiler.receipts[edge.outputs[0]], self.origins)
            read |= unit
            readers |= {key: readers.get(key, 0) | 1 << number for key in unit}
        for edge in edges:
            if edge.is_hipify:
                read |= tree.prints.take(hipify.tool_keys(tree, edge))
            elif made := tree.state.made.get(edge.outputs[0]):
                read |= made.read
        for key in tree.keys_for(self.component(name).copies):
            read |= tree.prints.take(tree.prints.folder_keys(key) if key.endswith("/") else [key])
        return Inputs(read, {key: f"{mask:x}" for key, mask in readers.items()})

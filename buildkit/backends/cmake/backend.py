"""CMake writes the Ninja file, its install components are the targets, and `cmake --install` places the files."""

import functools
import os
from pathlib import Path

from buildkit.backends.cmake import configure, file_api, presets, staging
from buildkit.backends.ninja import configure as ninja_configure
from buildkit.backends.ninja import hipify
from buildkit.backends.ninja.backend import NinjaBackend, Staged
from buildkit.base import digests
from buildkit.project import build_system


class CMakeBackend(NinjaBackend):
    def why_configure(self) -> str:
        return ninja_configure.cause(self.tree, self._summary())

    def write_graph(self, reason: str) -> None:
        tree, expected = self.tree, self.context.costs.configure
        ninja_configure.run(tree, reason, self._summary(), expected, lambda: configure.run(tree))

    def configure(self) -> None:
        super().configure()
        hipify.forget_others(self.tree, self.graph)
        if not self._components:
            project = self.tree.project
            reason = f"CMake installs nothing, and writes no library into {project.package}/"
            raise build_system.no_extension(project.checkout / project.subfolder, reason)

    def default_targets(self) -> list[str]:
        return []

    def targets(self) -> dict[str, str]:
        return {name: component.name for name, component in self._components.items()}

    def goals(self, target: str) -> list[str]:
        component = self._components[target]
        staging.require_inside(self.tree.project, target, component)
        made = filter(self.graph.makes, component.copies)
        return [*component.targets, *(os.path.relpath(path, self.tree.folder) for path in made)]

    def stage(self, target: str) -> Staged:
        return staging.stage(self.tree, target, self._components[target])

    def why_no_code_for(self, archs: list[str]) -> tuple[str, str]:
        unknown = "", "Look for where the project's CMake sets or filters its archs."
        return configure.list_lacking_arch(self.tree.project, archs) or unknown

    def time_configure(self, sources: Path, build: Path) -> float:
        return configure.time_plainly(self.tree.project, sources, build)

    def _summary(self) -> str:
        return digests.of_bytes(repr(presets.cache_variables(self.tree.project, self.tree.ninja)))

    @functools.cached_property
    def _components(self) -> dict[str, file_api.Component]:
        reply, project = file_api.Reply(self.tree.folder), self.tree.project
        found = reply.components()
        installed = {name for each in found.values() for name in each.targets}
        for name, each in reply.libraries().items():
            (library,) = each.libraries
            # A rule for the file, and not for the target, installs it too.
            is_installed = name in installed or any(library in other.copies for other in found.values())
            if not is_installed and staging.belongs(project, staging.name_of_uninstalled(project, library)):
                found.setdefault(name, each)
        return found

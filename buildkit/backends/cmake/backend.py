"""CMake writes the Ninja file, its install components are the targets, and `cmake --install` places the files."""

import functools
import os
from pathlib import Path

from buildkit.backends.cmake import configure, file_api, staging
from buildkit.backends.cmake.configure import list_lacking_arch, time_plainly
from buildkit.backends.cmake.staging import Destinations
from buildkit.backends.ninja import hipify
from buildkit.backends.ninja.backend import NinjaBackend, Staged
from buildkit.backends.ninja.configure import cause, run
from buildkit.project import build_system


class CMakeBackend(NinjaBackend):
    def why_configure(self) -> str:
        return cause(self.tree, configure.summary(self.tree))

    def write_graph(self, reason: str) -> None:
        tree, expected = self.tree, self.context.costs.configure
        run(tree, reason, configure.summary(tree), expected, lambda: configure.run(tree))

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
        staging.require_places(target, component, self._places, self.tree.project)
        made = [
            os.path.relpath(path, self.tree.folder) for path in component.copies if self.graph.makes(path)
        ]
        return [*component.targets, *made]

    def stage(self, target: str) -> Staged:
        return staging.stage(self.tree, target, self._components[target], self._places)

    def why_no_code_for(self, archs: list[str]) -> tuple[str, str]:
        unknown = "", "Look for where the project's CMake sets or filters its archs."
        return list_lacking_arch(self.tree.project, archs) or unknown

    def time_configure(self, sources: Path, build: Path) -> float:
        return time_plainly(self.tree.project, sources, build)

    @functools.cached_property
    def _components(self) -> dict[str, file_api.Component]:
        reply, places = file_api.Reply.load(self.tree.folder), self._places
        found = reply.components()
        installed = {name for each in found.values() for name in each.targets}
        for name, each in reply.libraries().items():
            # A rule for the file, and not for the target, installs it too.
            is_copied = any(each.libraries[0] in other.copies for other in found.values())
            if not (name in installed or is_copied) and places.belongs(
                places.of_uninstalled(each.libraries[0])
            ):
                found.setdefault(name, each)
        return found

    @functools.cached_property
    def _places(self) -> Destinations:
        return Destinations(self.tree.project)

"""CMake writes the Ninja file, its install components are the targets, and `cmake --install` places the files."""

import functools
import os
from pathlib import Path

from buildkit.backends.cmake import arch_lists, configure, file_api, plain_configure, staging
from buildkit.backends.ninja.backend import NinjaBackend, Staged


class CMakeBackend(NinjaBackend):
    def why_configure(self) -> str:
        return configure.cause(self.tree)

    def write_graph(self, reason: str) -> None:
        configure.run(self.tree, reason, self.context.costs.configure)

    def targets(self) -> dict[str, str]:
        return {name: component.name for name, component in self._components.items()}

    def goals(self, target: str) -> list[str]:
        component = self._components[target]
        made = [
            os.path.relpath(path, self.tree.folder) for path in component.copies if self.graph.makes(path)
        ]
        return [*component.targets, *made]

    def stage(self, target: str) -> Staged:
        return staging.stage(self.tree, target, self._components[target])

    def why_no_code_for(self, archs: list[str]) -> tuple[str, str]:
        unknown = "", "Look for where the project's CMake sets or filters its archs."
        return arch_lists.lacking(self.tree.project, archs) or unknown

    def time_configure(self, sources: Path, build: Path) -> float:
        return plain_configure.timed(self.tree.project, sources, build)

    @functools.cached_property
    def _components(self) -> dict[str, file_api.Component]:
        return file_api.Reply.load(self.tree.folder).components()

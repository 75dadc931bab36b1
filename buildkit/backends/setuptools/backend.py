"""setup.py is asked for its commands, each library is a target, and the wheel's folder shows where it goes."""

import functools
import os
from pathlib import Path

from buildkit.backends.api import Built
from buildkit.backends.ninja import configuring
from buildkit.backends.ninja.backend import NinjaBackend, Staged
from buildkit.backends.setuptools import configure, hipify
from buildkit.backends.setuptools.configure import Learned
from buildkit.base import files
from buildkit.base.errors import UsageError
from buildkit.model.record import Compile


class SetuptoolsBackend(NinjaBackend):
    def why_configure(self) -> str:
        return configuring.cause(self.tree, self._summary) or self._learned.incomplete

    def translate_again(self) -> str:
        changed = hipify.run_again(self.tree, self._learned.hipify)
        self._hipified |= changed or {}
        return "hipify translates other files than before" if changed is None else ""

    def write_graph(self, reason: str) -> None:
        before = hipify.digests(self.tree)
        write = functools.partial(configure.run, self.tree, self._shim_settings.jobs)
        configuring.run(self.tree, reason, self._summary, self.context.costs.configure, write)
        self.__dict__.pop("_learned", None)
        self._hipified |= hipify.changed_since(self.tree, before)

    def targets(self) -> dict[str, str]:
        return {name: name for name in self._learned.targets}

    def default_targets(self) -> list[str]:
        return list(self._learned.targets)

    def goals(self, target: str) -> list[str]:
        made = filter(self.graph.makes, self._learned.targets[target].values())
        return [files.relative_to(path, self.tree.folder) or path for path in made]

    def stage(self, target: str) -> Staged:
        project, staged = self.tree.project, {}
        if self._learned.warning:
            self.tree.events.warn(self._learned.warning)
        files.remove_tree(root := project.work.staging / target)
        for name, source in self._learned.targets[target].items():
            (copy := root / name).parent.mkdir(parents=True, exist_ok=True)
            files.clone(Path(source), copy)
            staged[project.path_from_wheel(name)] = copy
        return Staged(staged, {})

    def outputs(self, target: str) -> Built:
        built, project = super().outputs(target), self.tree.project
        if reason := self._learned.incomplete:
            built.compiles.append(Compile(project.script, "compiled", "plain", [], 0, 0, incomplete=reason))
        return built

    def why_no_code_for(self, archs: list[str]) -> tuple[str, str]:
        return "", f"Look for where {self.tree.project.script or 'the project'} sets or filters its archs."

    def time_configure(self, sources: Path, build: Path) -> float:
        raise UsageError(
            "config", "`bench configure` times CMake, and this project is built with setuptools", ""
        )

    @property
    def _summary(self) -> str:
        return os.fspath(self.tree.folder)

    @functools.cached_property
    def _learned(self) -> Learned:
        return configure.load(self.tree)

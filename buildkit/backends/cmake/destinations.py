"""Says where in the service's environment a file belongs, from where CMake puts it."""

import functools
import os

from buildkit.backends.cmake import cmake_presets
from buildkit.base import files
from buildkit.model.project import Project


class Destinations:
    def __init__(self, project: Project) -> None:
        self._project = project

    def in_wheel(self, place: str) -> str:
        """`place` is absolute, or relative to the install prefix. Outside the wheel, it stays absolute."""
        project, place = self._project, os.path.normpath(os.path.join(cmake_presets.PREFIX, place))
        if (inside := files.relative_to(place, cmake_presets.PREFIX)) is not None:
            below = project.config.install_prefix or project.prefix * project.preset.install_in_package
            return os.path.normpath(os.path.join(below, inside))
        name = files.relative_to(place, project.work.overlay)
        if name and (path := project.path_from_checkout(name)):
            return project.in_wheel(path)
        roots = (project.python.site_packages, project.work.overlay / project.subfolder)
        return next(filter(None, (files.relative_to(place, root) for root in roots)), place)

    def of_uninstalled(self, library: str) -> str:
        """For one that no rule installs: where CMake writes it, or else where the installed wheel has its name."""
        if self.belongs(name := self.in_wheel(library)):
            return name
        listed = [path for path in self._installed if os.path.basename(path) == os.path.basename(library)]
        return listed[0] if len(listed) == 1 else name

    def belongs(self, name: str) -> bool:
        """Whether this file of the wheel is in one of the project's packages, or is a module of its own."""
        project = self._project
        top = name.partition("/")[0] if "/" in name else name.partition(".")[0]
        if project.prefix and name.startswith(f"{project.prefix}/"):
            return True
        return top in project.python.top_level

    @functools.cached_property
    def _installed(self) -> list[str]:
        record = self._project.python.wheel_record
        return [line.rsplit(",", 2)[0] for line in files.read_text(record).splitlines()] if record else []

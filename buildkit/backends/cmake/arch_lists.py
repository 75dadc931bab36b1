"""Finds the line of a project's CMake files that drops an arch without a word."""

import re
from pathlib import Path

from buildkit.base import files
from buildkit.model.project import Project

_ARCH_LIST = re.compile(r"\s*set\s*\(\s*(\w*SUPPORTED_ARCH\w*)\s+(.*gfx.*)", re.IGNORECASE)


def lacking(project: Project, wanted: list[str]) -> tuple[str, str] | None:
    """The message and hint, if the project has a list of supported archs that lacks some of these."""
    overlay = project.work.overlay
    # Only lists of gfx archs drop a name without a word.
    wanted = [arch for arch in wanted if arch.startswith("gfx")]
    top = overlay / project.subfolder / project.config.source_dir
    for path in [*top.glob("CMakeLists.txt"), *sorted(top.glob("cmake/*.cmake"))]:
        for number, line in enumerate(files.read_text(path).split("\n"), 1):
            if listed := _ARCH_LIST.match(line):
                names = re.split(r"[\s;\")]+", listed[2])
                if missing := ", ".join(arch for arch in wanted if arch not in names):
                    place = f"{Path(path).relative_to(overlay)}:{number}"
                    return (
                        f"{listed[1]} at {place} does not list {missing}",
                        f"Add {missing} to that line, or use the vendor's fork of the project. "
                        "Then check the kernels' own arch guards: they may compile to stubs for it."
                        + _how_to_hide(project),
                    )
    return None


def _how_to_hide(project: Project) -> str:
    arch = project.preset.arch
    if not (arch and arch.selectors and len(project.archs) > 1):
        return ""
    return f" If it is an integrated GPU's, hide that with {arch.selectors[0]}, or name the other archs."

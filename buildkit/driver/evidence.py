"""Proves the archs: first from the compile commands, then from the binary."""

import re
from collections.abc import Collection
from pathlib import Path

from buildkit.base import files
from buildkit.base.errors import Failure
from buildkit.driver.manifest import Edge
from buildkit.model.project import Project

_ARCH_LIST = re.compile(r"\s*set\s*\(\s*(\w*SUPPORTED_ARCH\w*)\s+(.*gfx.*)", re.IGNORECASE)


def command_archs(project: Project, edge: Edge) -> list[str]:
    arch = project.preset.arch
    return sorted(set(re.findall(arch.flag, edge.variables.get("FLAGS", "")))) if arch else []


def lacking(wanted: list[str], present: Collection[str]) -> list[str]:
    """Features such as `:xnack-` do not count, and sm_90a is code for an sm_90 card."""
    names = {*present, *(re.sub(r"^(sm_\d+)[af]$", r"\1", name) for name in present)}
    return [arch for arch in wanted if arch.partition(":")[0] not in names]


def require(project: Project, present: Collection[str], where: str) -> None:
    if missing := lacking(project.archs, present):
        message = f"{', '.join(missing)} was asked for, but {where} only {', '.join(sorted(present))}"
        if unlisted := unlisted_archs(project, missing):
            raise Failure("arch", f"{message}: {unlisted[0]}", unlisted[1])
        raise Failure("arch", message, "Look for where the project's CMake sets or filters its archs.")


def unlisted_archs(project: Project, wanted: list[str]) -> tuple[str, str] | None:
    """The message and hint, if the project has a list of supported archs that lacks some of these."""
    overlay = project.work.overlay
    for path in [overlay / "CMakeLists.txt", *sorted(overlay.glob("cmake/*.cmake"))]:
        for number, line in enumerate(files.read_text(path).split("\n"), 1):
            if listed := _ARCH_LIST.match(line):
                names = re.split(r"[\s;\")]+", listed[2])
                if missing := ", ".join(arch for arch in wanted if arch not in names):
                    place = f"{Path(path).relative_to(overlay)}:{number}"
                    return (
                        f"{listed[1]} at {place} does not list {missing}",
                        f"Add {missing} to that line, or use the vendor's fork of the project. "
                        "Then check the kernels' own arch guards: they may compile to stubs for it.",
                    )
    return None

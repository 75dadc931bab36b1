"""Proves the archs: first from the compile commands, then from the binary."""

import re
from collections.abc import Collection
from pathlib import Path

from buildkit.backends.ninja.graph import Edge
from buildkit.base import files
from buildkit.base.errors import Failure
from buildkit.model.project import Project
from buildkit.project import compatibility

_ARCH_LIST = re.compile(r"\s*set\s*\(\s*(\w*SUPPORTED_ARCH\w*)\s+(.*gfx.*)", re.IGNORECASE)


def command_archs(project: Project, edge: Edge) -> list[str]:
    arch = project.preset.arch
    if not arch:
        return []
    flags = edge.variables.get("FLAGS", "")
    for pattern, replacement in arch.shorthands:
        flags = re.sub(pattern, replacement, flags)
    return sorted(set(re.findall(arch.flag, flags)))


def lacking(wanted: list[str], present: Collection[str]) -> list[str]:
    """Those of the wanted cards on which none of the present code runs."""
    return [card for card in wanted if not any(compatibility.runs_on(code, card) for code in present)]


def require(project: Project, present: Collection[str], where: str) -> None:
    if missing := lacking(project.archs, present):
        message = f"{', '.join(missing)} was asked for, but {where} only {', '.join(sorted(present))}"
        if unlisted := unlisted_archs(project, missing):
            raise Failure("arch", f"{message}: {unlisted[0]}", unlisted[1])
        raise Failure("arch", message, "Look for where the project's CMake sets or filters its archs.")


def unlisted_archs(project: Project, wanted: list[str]) -> tuple[str, str] | None:
    """The message and hint, if the project has a list of supported archs that lacks some of these."""
    overlay = project.work.overlay
    # Only lists of gfx archs drop a name without a word.
    wanted = [arch for arch in wanted if arch.startswith("gfx")]
    for path in [overlay / "CMakeLists.txt", *sorted(overlay.glob("cmake/*.cmake"))]:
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

"""Writes the overlay's CMakePresets.json: the project's own presets, and ours after them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.backends.ninja import git_wrapper
from buildkit.base import files
from buildkit.base.errors import UsageError, suggest
from buildkit.model.project import Project
from buildkit.shim.settings import SHIM
from buildkit.source.overlay import PRESETS, PROJECT_PRESETS

NAME = "buildkit"
# The install runs under DESTDIR, so nothing is ever written here.
PREFIX = "/site-packages"
_LANGUAGES = ("C", "CXX", "CUDA", "HIP")
_OLDEST_SCHEMA = 3
_HOOKS = ("hook.cmake", "fetch.cmake")


class Given(NamedTuple):
    """A call of CMake that a project's script has made."""

    variables: dict[str, str]
    # Those and the other arguments that concern the project, such as `-C FILE`.
    arguments: list[str]
    source: Path
    folder: Path


def cache_variables(project: Project, ninja: Path, script: Given | None = None) -> dict[str, str]:
    work, defaults = project.work, dict(project.cache_variables)
    if script:
        # The preset says where the SDK is. How to optimise is the script's business, as under pip.
        defaults.pop("CMAKE_BUILD_TYPE", None)
    given = defaults | (script.variables if script else {}) | project.given_variables
    launchers = [f"CMAKE_{language}_COMPILER_LAUNCHER" for language in _LANGUAGES]
    # A launcher in the environment, or in an inherited preset, is the project's own.
    unset = [name for name in launchers if not (project.config.cmake_preset or name in project.build_env)]
    hooks = [str(work.tools / name) for name in _HOOKS]
    includes = given.get("CMAKE_PROJECT_TOP_LEVEL_INCLUDES") or _inherited_includes(project)
    return {
        **(dict.fromkeys(unset, project.toolchain.ccache) if project.toolchain.ccache else {}),
        **({"GIT_EXECUTABLE": str(git_wrapper.path_in(work.tools))} if project.toolchain.git else {}),
        "FETCHCONTENT_BASE_DIR": str(work.deps),
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        **given,
        "CMAKE_MAKE_PROGRAM": str(ninja),
        **({} if script else {"CMAKE_INSTALL_PREFIX": PREFIX}),
        # The hook asks for the linker's list itself, with more linkers than CMake would.
        "CMAKE_LINK_DEPENDS_USE_LINKER": "OFF",
        "CMAKE_PROJECT_TOP_LEVEL_INCLUDES": ";".join(filter(None, [includes, *hooks])),
        "BUILDKIT_SHIM": str(work.tools / SHIM),
        "BUILDKIT_FETCHED": str(work.fetched),
    }


def write(project: Project, build: Path, variables: dict[str, str], env: dict[str, str]) -> None:
    for name in _HOOKS:
        files.write_if_changed(project.work.tools / name, Path(__file__).with_name(name).read_bytes())
    document = _project_presets(project)
    configure: dict[str, Any] = {
        "name": NAME,
        "displayName": f"buildkit: {project.preset.description}",
        "generator": "Ninja",
        "binaryDir": _literal(str(build)),
        "cacheVariables": {name: _literal(value) for name, value in variables.items()},
        "environment": {name: _literal(env[name]) for name in project.own_env if name in env},
    }
    if parent := project.config.cmake_preset:
        known = [preset.get("name") for preset in document.get("configurePresets", [])]
        if parent not in known and not document.get("include"):
            message = f"cmake_preset: {PRESETS} has no preset '{parent}'"
            raise UsageError("config", message, suggest(parent, known))
        configure["inherits"] = parent
    document["version"] = max(document.get("version", 0), _OLDEST_SCHEMA)
    added = {"configurePresets": configure, "buildPresets": {"name": NAME, "configurePreset": NAME}}
    for kind, ours in added.items():
        document[kind] = [*(preset for preset in document.get(kind, []) if preset.get("name") != NAME), ours]
    files.write_if_changed(project.work.overlay / PRESETS, json.dumps(document, indent=2) + "\n")


def _project_presets(project: Project) -> dict[str, Any]:
    path = project.work.overlay / PROJECT_PRESETS
    try:
        return dict(json.loads(path.read_text("utf-8-sig"))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        message = f"{project.checkout / PRESETS} is not valid: {error}"
        raise UsageError("config", message, "Correct it.") from None


def _inherited_includes(project: Project) -> str:
    """The inherited preset's CMAKE_PROJECT_TOP_LEVEL_INCLUDES, which ours would hide."""
    presets = {preset.get("name"): preset for preset in _project_presets(project).get("configurePresets", [])}
    pending = [project.config.cmake_preset]
    while pending:
        preset = presets.pop(pending.pop(0), {})
        if value := preset.get("cacheVariables", {}).get("CMAKE_PROJECT_TOP_LEVEL_INCLUDES"):
            text: str = value["value"] if isinstance(value, dict) else value
            return text.replace("${sourceDir}", str(project.work.overlay))
        parents = preset.get("inherits", [])
        pending[:0] = [parents] if isinstance(parents, str) else parents
    return ""


def _literal(text: str) -> str:
    return text.replace("$", "${dollar}")

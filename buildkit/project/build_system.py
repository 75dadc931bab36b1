"""Tells from a project's build files how pip would build it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.base import files
from buildkit.base.digest_index import Digests
from buildkit.base.errors import UsageError
from buildkit.model.config import Config
from buildkit.model.preset import Preset
from buildkit.project import checkout, schema

_BUILD_BACKEND = re.compile(r"""^\s*build-backend\s*=\s*["']([^"']+)""", re.MULTILINE)
_BUILDS_SOMETHING = re.compile(r"Extension\(|cythonize\(|ext[-_]modules|build_ext")
_NAMES = {"scikit_build_core.build": "scikit-build-core", "setuptools.build_meta": "setuptools"}
# These have no build of their own for a compiled library.
_ONLY_PACK = ("hatchling.build", "flit_core.buildapi")
_COMPILES_AT_RUN_TIME = re.compile(r"cpp_extension\.load|\bload_inline\(|\bnvrtc|\bJitSpec\b")
# The presets hold all that vLLM's setup.py would tell CMake, and it needs much that a service may lack.
_KNOWN_TO_PRESETS = "VLLM_PYTHON_EXECUTABLE"


class BuildSystem(NamedTuple):
    backend: str
    # Whether the project's own build is run. If not, buildkit drives its CMake directly.
    makes_wheel: bool
    # The script that pip would run, relative to the project's folder. Empty if there is none to run.
    script: str = ""

    def build_files(self, folder: Path) -> list[Path]:
        names = ["CMakeLists.txt"] * (self.backend != "setuptools")
        names += [self.script, "pyproject.toml"] * (self.backend != "cmake")
        return [folder / name for name in names if name]


def detect(folder: Path, settings: Config, preset: Preset, known: Digests) -> BuildSystem:
    """Chooses what to run, by the text of the build files. What is installed follows from running it."""

    def text(name: str) -> str:
        return checkout.without_comments(folder / name) if known.seen.note(folder / name) else ""

    if settings.setup_script and not known.seen.note(folder / settings.setup_script):
        message = f"setup_script: there is no {folder / settings.setup_script}"
        raise UsageError("config", message, "Correct it.")
    lists, metadata = text(f"{settings.source_dir or '.'}/CMakeLists.txt"), text("pyproject.toml")
    if settings.source_dir and not lists:
        raise UsageError("config", f"source_dir: {settings.source_dir} has no CMakeLists.txt", "Correct it.")
    is_for_cmake = settings.cmake or settings.cmake_preset or settings.install_prefix or settings.source_dir
    custom = settings.setup_script
    if not (custom or is_for_cmake):
        custom = _only_one([name for name in preset.setup_scripts if text(name)])
    declared = _BUILD_BACKEND.findall(metadata)
    tool = _NAMES.get(declared[0].partition(":")[0], declared[0]) if declared and not custom else "setuptools"
    code = text(custom or "setup.py")
    script = (custom or "setup.py") if code and tool != "scikit-build-core" else ""
    drives_cmake = "cmake" in code.lower() or "skbuild" in code
    builds_itself = custom or _BUILDS_SOMETHING.search(code + metadata)
    prefers_cmake = lists and (drives_cmake or is_for_cmake or not builds_itself)
    backend = settings.backend or ("cmake" if prefers_cmake and tool in ("setuptools", *_ONLY_PACK) else tool)
    if backend == "cmake" and (not drives_cmake or _KNOWN_TO_PRESETS in code):
        return BuildSystem(backend, makes_wheel=False)
    return BuildSystem(backend, makes_wheel=True, script=script)


def _only_one(found: list[str]) -> str:
    if len(found) > 1:
        hint = f'Name yours in buildkit.toml, as in setup_script = "{found[-1]}".'
        raise UsageError("config", f"{' and '.join(found)} could both be this project's build script", hint)
    return found[0] if found else ""


def table_of(folder: Path) -> dict[str, Any]:
    """The project's [build-system] table."""
    metadata = folder / "pyproject.toml"
    return dict(schema.read_toml(metadata).get("build-system", {})) if metadata.exists() else {}


def no_extension(folder: Path, reason: str) -> UsageError:
    """The error for a project in which there is nothing to build."""
    for path in folder.glob("[!.]*/**/*.py"):
        name = path.relative_to(folder)
        is_own = {"site-packages", "tests", "test"}.isdisjoint(name.parts)
        if is_own and ("jit" in name.parts or _COMPILES_AT_RUN_TIME.search(files.read_text(path))):
            message = f"{folder} has no extension to build: it compiles its kernels at run time (see {name})"
            hint = "Edit the sources that it has installed, and restart the service."
            return UsageError("jit", message, hint)
    hint = "If a variable switches the extension on, set it."
    message = f"{folder} has no extension that buildkit can build: {reason}"
    return UsageError("no-extension", message, checkout.hint_at_projects_below(folder) or hint)

"""Tells from a project's build files how pip would build it."""

import re
from pathlib import Path
from typing import NamedTuple

from buildkit.base import files
from buildkit.base.digest_index import Digests
from buildkit.base.errors import UsageError
from buildkit.model.config import Backend, Config
from buildkit.model.preset import Preset
from buildkit.project import checkout

_COMMENT = re.compile(r"(?<!\S)#.*")
_BUILD_BACKEND = re.compile(r"""^\s*build-backend\s*=\s*["']([^"']+)""", re.MULTILINE)
_DECLARES_EXTENSIONS = re.compile(r"Extension\(|cythonize\(|ext[-_]modules")
_INSTALLS_A_MODULE = re.compile(r"(?=.*\binstall\s*\()(?=.*(python|pybind|nanobind))", re.I | re.DOTALL)
_COMPILES_AT_RUN_TIME = re.compile(r"cpp_extension\.load|\bload_inline\(|\bnvrtc|\bJitSpec\b")
# The presets hold all that vLLM's setup.py would tell CMake, and it needs much that a service may lack.
_KNOWN_TO_PRESETS = "VLLM_PYTHON_EXECUTABLE"


class BuildSystem(NamedTuple):
    backend: Backend
    # The script that pip would run, relative to the project's folder. Empty if none has to be asked.
    script: str

    def build_files(self, folder: Path) -> list[Path]:
        names = ["CMakeLists.txt"] * (self.backend != "setuptools")
        names += [self.script, "pyproject.toml"] * (self.backend != "cmake")
        return [folder / name for name in names if name]


def detect(folder: Path, settings: Config, preset: Preset, known: Digests) -> BuildSystem:
    def text(name: str) -> str:
        present = known.seen.note(folder / name)
        return _COMMENT.sub("", files.read_text(folder / name)) if present else ""

    if settings.setup_script and not known.seen.note(folder / settings.setup_script):
        raise UsageError(
            "config", f"setup_script: there is no {folder / settings.setup_script}", "Correct it."
        )
    lists, metadata = text(f"{settings.source_dir or '.'}/CMakeLists.txt"), text("pyproject.toml")
    if settings.source_dir and not lists:
        raise UsageError("config", f"source_dir: {settings.source_dir} has no CMakeLists.txt", "Correct it.")
    tool = (_BUILD_BACKEND.findall(metadata) or ["setuptools"])[0]
    is_for_cmake = settings.cmake or settings.cmake_preset or settings.install_prefix or settings.source_dir
    vendors = settings.setup_script or next(filter(text, [] if is_for_cmake else preset.setup_scripts), "")
    script = vendors or "setup.py"
    code = text(script)
    drives_cmake = "cmake" in code.lower() or "skbuild" in code

    if settings.backend:
        backend = settings.backend
    elif tool == "scikit_build_core.build" and not vendors:
        backend = "scikit-build-core"
    elif (lists and (drives_cmake or is_for_cmake or not _DECLARES_EXTENSIONS.search(code + metadata))) or (
        lists and not vendors and _INSTALLS_A_MODULE.match(lists)
    ):
        backend = "cmake"
    elif code or tool.startswith("setuptools"):
        backend = "setuptools"
    else:
        raise no_extension(folder, f"it is built with {tool}, which buildkit does not drive")
    if backend == "cmake":
        return BuildSystem(backend, script if drives_cmake and _KNOWN_TO_PRESETS not in code else "")
    return BuildSystem(backend, script if code and backend == "setuptools" else "")


def no_extension(folder: Path, reason: str) -> UsageError:
    """The error for a project in which there is nothing to build."""
    for path in folder.glob("[!.]*/**/*.py"):
        name = path.relative_to(folder)
        if not {"site-packages", "tests", "test"} & set(name.parts) and (
            "jit" in name.parts or _COMPILES_AT_RUN_TIME.search(files.read_text(path))
        ):
            message = f"{folder} has no extension to build: it compiles its kernels at run time (see {name})"
            return UsageError(
                "jit", message, "Edit the sources that it has installed, and restart the service."
            )
    hint = "buildkit drives CMake, setuptools and scikit-build-core. If a variable switches the extension on, set it."
    message = f"{folder} has no extension that buildkit can build: {reason}"
    return UsageError("no-extension", message, checkout.hint_at_projects_below(folder) or hint)

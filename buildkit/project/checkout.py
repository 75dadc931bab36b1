"""Finds the project's folder, and the folder that has to be copied to build it."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from buildkit.base import files
from buildkit.base.errors import UsageError, some

CONFIG_FILE = "buildkit.toml"
BUILD_FILES = ("CMakeLists.txt", "setup.py", "pyproject.toml")
# A pyproject.toml may hold only the settings of tools.
_BUILDS_SOMETHING = re.compile(r"^\s*\[\s*(build-system|project)\s*\]", re.MULTILINE)
_COMMENT = re.compile(r"(?<!\S)#.*")
_PATH_ABOVE = re.compile(r"""(?:(?:SOURCE|LIST)_DIR\}/|(?<=[\s"'(=])(?:-I)?)((?:\.\./)+[\w.-]+)""")
_MAY_GO_UP = re.compile(
    r"""(SOURCE|LIST)_DIR\}/\.\.|["']\.\.["']|\bpardir\b|\.parent\.parent|parents\[1|dirname\((os\.path\.)?dirname"""
)


def find_project(start: Path) -> tuple[Path | None, list[Path]]:
    """The nearest project with a config file; else the outermost CMake one, or the nearest Python one.

    Also returns every path whose presence or content led there.
    """
    consulted: list[Path] = []
    cmake = python = None
    for folder in (start, *start.parents):
        consulted += (folder / name for name in (CONFIG_FILE, *BUILD_FILES))
        has_cmake, has_python = (folder / "CMakeLists.txt").exists(), _is_python_project(folder)
        if (has_cmake or has_python) and (folder / CONFIG_FILE).exists():
            return folder, consulted
        if has_cmake:
            cmake = folder
        if has_python and not python:
            python = folder
        if _is_repository_top(folder):
            break
    # A CMake folder with no package of its own, such as csrc/, is a part of the Python project above it.
    is_part = cmake and python in cmake.parents and not any(cmake.glob("**/__init__.py"))
    return python if is_part else cmake or python, consulted


def no_project(start: Path) -> UsageError:
    """The error for a folder outside any project. Its hint takes a search, which is slow from `/`."""
    hint = "Run buildkit in the project's checkout, or name it with -C DIR."
    message = f"there is no CMakeLists.txt, setup.py or pyproject.toml in {start} or above it"
    return UsageError("no-project", message, hint_at_projects_below(start) or hint)


def hint_at_projects_below(folder: Path) -> str:
    """A hint that names the projects below a folder; empty if there is none."""
    for depth in ("*", "*/*"):
        # Unlike `Path.glob`, this passes over all that it cannot look into, as in /proc.
        paths = (path for name in BUILD_FILES for path in glob.glob(f"{depth}/{name}", root_dir=folder))
        if found := sorted(set(map(os.path.dirname, paths))):
            return f"Name one of the projects below with -C DIR: {some(found, 12)}."
    return ""


def to_copy(project: Path, given: str | None, build_files: Iterable[Path]) -> Path:
    """The project's folder; or its repository's top, if a build file reaches above that folder."""
    if given:
        if Path(given) not in (project, *project.parents):
            raise UsageError("config", f"checkout: {given} does not hold {project}", 'Try checkout = "..".')
        return Path(given)
    top = next(filter(_is_repository_top, (project, *project.parents)), None)
    if top == project:
        return project
    for file in filter(Path.is_file, build_files):
        text = without_comments(file)
        existing = (path for path in _PATH_ABOVE.findall(text) if os.path.exists(project / path))
        outside = (path for path in existing if not (project / path).resolve().is_relative_to(project))
        above = next(outside, None)
        if top and (above or _MAY_GO_UP.search(text)):
            return top
        if above:
            hint = f'Say which folder holds all the sources in {CONFIG_FILE}, as in checkout = "..".'
            raise UsageError("config", f"{file} uses {above}, which is outside the project's folder", hint)
    return project


def _is_python_project(folder: Path) -> bool:
    # A package may have a module that is called setup.
    if (folder / "setup.py").exists() and not (folder / "__init__.py").exists():
        return True
    metadata = folder / "pyproject.toml"
    return metadata.is_file() and bool(_BUILDS_SOMETHING.search(metadata.read_text("utf-8-sig", "replace")))


def _is_repository_top(folder: Path) -> bool:
    """Whether a folder is a repository's top. A submodule's is not: the project may lie further up."""
    git = folder / ".git"
    return git.is_dir() or (git.exists() and "/modules/" not in git.read_text())


def has_device_sources(folder: Path) -> bool:
    for _, folders, names in os.walk(folder):
        if any(name.endswith((".cu", ".cuh", ".hip", ".mlu", ".maca")) for name in names):
            return True
        folders[:] = [name for name in folders if not name.startswith(".") and name != "site-packages"]
    return False


def without_comments(build_file: Path) -> str:
    return _COMMENT.sub("", files.read_text(build_file))

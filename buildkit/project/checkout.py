"""Finds the project's folder, and the folder that has to be copied to build it."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from buildkit.base import files
from buildkit.base.errors import UsageError, some
from buildkit.model.project import Interpreter
from buildkit.project import interpreter
from buildkit.project.facts import Facts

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
    """The nearest one with a config file; else the outermost CMake project, or the nearest Python one.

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
    """Its hint takes a search, which is slow from the top of a file system."""
    hint = "Run buildkit in the project's checkout, or name it with -C DIR."
    message = f"there is no CMakeLists.txt, setup.py or pyproject.toml in {start} or above it"
    return UsageError("no-project", message, hint_at_projects_below(start) or hint)


def hint_at_projects_below(folder: Path) -> str:
    """Empty if there is none."""
    for depth in ("*", "*/*"):
        # Unlike `Path.glob`, this passes over all that it cannot look into, as in /proc.
        paths = (path for name in BUILD_FILES for path in glob.glob(f"{depth}/{name}", root_dir=folder))
        if found := sorted(set(map(os.path.dirname, paths))):
            return f"Name one of the projects below with -C DIR: {some(found, 12)}."
    return ""


def to_copy(project: Path, given: str | None, build_files: Iterable[Path]) -> Path:
    """The project's folder; or its repository's top, if a build file reaches above that folder."""
    if given:
        if (chosen := Path(given)) not in (project, *project.parents):
            raise UsageError("config", f"checkout: {given} does not hold {project}", 'Try checkout = "..".')
        return chosen
    top = next(filter(_is_repository_top, (project, *project.parents)), None)
    if top == project:
        return project
    for file in filter(Path.is_file, build_files):
        text = _COMMENT.sub("", files.read_text(file))
        above = next(_existing_paths_above(project, text), None)
        if top and (above or _MAY_GO_UP.search(text)):
            return top
        if above:
            hint = f'Say which folder holds all the sources in {CONFIG_FILE}, as in checkout = "..".'
            raise UsageError("config", f"{file} uses {above}, which is outside the project's folder", hint)
    return project


def _existing_paths_above(project: Path, text: str) -> Iterator[str]:
    for path in _PATH_ABOVE.findall(text):
        if os.path.exists(project / path) and not (project / path).resolve().is_relative_to(project):
            yield path


def _is_python_project(folder: Path) -> bool:
    metadata = folder / "pyproject.toml"
    # A package may have a module that is called setup.
    return ((folder / "setup.py").exists() and not (folder / "__init__.py").exists()) or (
        metadata.is_file() and bool(_BUILDS_SOMETHING.search(metadata.read_text("utf-8-sig", "replace")))
    )


def _is_repository_top(folder: Path) -> bool:
    """In a submodule .git is a file, and the project may lie further up."""
    git = folder / ".git"
    return git.is_dir() or (git.exists() and "/modules/" not in git.read_text())


def has_device_sources(folder: Path) -> bool:
    for _, folders, names in os.walk(folder):
        if any(name.endswith((".cu", ".cuh", ".hip", ".mlu", ".maca")) for name in names):
            return True
        folders[:] = [name for name in folders if not name.startswith(".") and name != "site-packages"]
    return False


# MERGED Where there is no checkout, the project is the package that buildkit has installed a build in.


_NO_PACKAGE = "buildkit_asks_for_no_package"


def store_of(python: Interpreter, package: str) -> Path:
    """Its name is no package's folder of pins, as no package's name has a dash."""
    return Path(python.site_packages, f".buildkit-{package}-builds")


def pinned_package(given_python: str | None, nowhere: Path, facts: Facts) -> str | None:
    for python in interpreter.each(given_python, _NO_PACKAGE, nowhere, facts):
        pins = Path(python.site_packages).glob(".buildkit-*")
        found = sorted({path.name.split("-")[1] for path in pins})
        if len(found) > 1:
            message = f"buildkit has installed builds of {', '.join(found)} for {python.executable}"
            raise UsageError("config", message, "Choose one with the variable BUILDKIT_PACKAGE.")
        if found:
            return found[0]
    return None

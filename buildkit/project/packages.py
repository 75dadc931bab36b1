"""Finds what a project is called in Python, and where its Python sources lie in the checkout."""

import os
import re
from pathlib import Path

from buildkit.base import files
from buildkit.base.errors import UsageError
from buildkit.model.project import Choice, Interpreter
from buildkit.project.schema import read_toml

_SOURCE_PARENTS = ("", "src/", "python/")
_NOT_THE_PACKAGE = ("tests", "test", "docs", "examples", "benchmarks", "scripts", "tools")
_NOT_A_PARENT = (*_NOT_THE_PACKAGE, "build")
_NAMED = re.compile(r"""(?:\b|_)name\s*[=:]\s*["']?([\w.-]+)""", re.IGNORECASE)


def in_checkout(folder: Path) -> set[str]:
    """The package that the project is named after, or else all of them."""
    inits = (path for parent in _SOURCE_PARENTS for path in folder.glob(f"{parent}[!.]*/__init__.py"))
    found = {path.parent.name for path in inits}.difference(_NOT_THE_PACKAGE)
    if len(found) > 1 and (folder / "pyproject.toml").exists():
        name = read_toml(folder / "pyproject.toml").get("project", {}).get("name", "")
        found = found & {re.sub(r"[-.]", "_", name).lower()} or found
    return found


def distribution_names(folder: Path) -> list[str]:
    """What the project may be called for pip, the likeliest first. Its setup.py is not run for that."""
    paths = (folder / name for name in ("PKG-INFO", "pyproject.toml", "setup.cfg", "setup.py"))
    texts = (files.read_text(path) for path in paths if path.is_file())
    return list(dict.fromkeys([*(name for text in texts for name in _NAMED.findall(text)[:20]), folder.name]))


def not_found(folder: Path, found: set[str]) -> UsageError:
    problem = f"has several packages: {', '.join(sorted(found))}" if found else "has no Python package"
    hint = (
        "Install the project for the service's Python, with pip; "
        'or name the package or module that holds the extension in buildkit.toml: package = "NAME".'
    )
    return UsageError("config", f"{folder} {problem}", hint)


def named(package: str) -> Choice:
    if not re.fullmatch(r"\w+(\.\w+)*", package):
        raise UsageError("config", f"package: '{package}' cannot be imported", "Give its import name.")
    return Choice("package", package)


def sources_of(
    checkout: Path, folder: Path, package: str, python: Interpreter, given: str | None
) -> str | None:
    """The folder in the checkout that stands for the installed one. `folder` is the project's."""
    if given is not None:
        found = os.path.relpath(folder / given, checkout)
        if found.startswith(".") or not (checkout / found).is_dir():
            raise UsageError("config", f"package_dir: {given} is no folder in {folder}", "Correct it.")
        return found
    if python.is_module:
        home = Path(python.package_folder or "")
        is_editable = home.is_relative_to(folder.resolve()) and not is_site_packages(home)
        return os.path.relpath(home, checkout.resolve()) if is_editable else os.path.relpath(folder, checkout)
    inner = package.replace(".", "/")
    places = [folder / parent / inner for parent in _SOURCE_PARENTS]
    # Any other parent that setuptools' package_dir may name.
    inits = sorted(folder.glob(f"[!.]*/{inner}/__init__.py"))
    places += (path.parent for path in inits if path.relative_to(folder).parts[0] not in _NOT_A_PARENT)
    return next((os.path.relpath(place, checkout) for place in places if place.is_dir()), None)


def installed_sources(
    checkout: Path, folder: Path, package: str, package_dir: str | None, python: Interpreter
) -> dict[str, str]:
    """The packages and modules that the project installs: each in the checkout, and relative to the package."""
    depth = 0 if python.is_module else package.count(".") + 1
    up = "../" * depth
    beside = [Path(os.path.normpath(checkout / package_dir / up))] if package_dir else []
    parents = [*beside, *(folder / parent for parent in _SOURCE_PARENTS)]
    found = {package_dir: "."} if package_dir and depth else {}
    for top in python.top_level:
        if depth and top == package.partition(".")[0]:
            continue
        places = (parent / name for parent in parents for name in (f"{top}/__init__.py", f"{top}.py"))
        if place := next(filter(Path.is_file, places), None):
            place = place.parent if place.name == "__init__.py" else place
            found[os.path.relpath(place, checkout)] = up + place.name
    return found


def is_site_packages(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages")

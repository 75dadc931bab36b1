"""Says where this Python finds the package and torch, without importing either."""

from __future__ import annotations

import ast
import glob
import importlib.machinery
import importlib.metadata
import json
import os
import platform
import re
import runpy
import site
import sys
import sysconfig
from typing import Any

origins = runpy.run_path(os.path.join(os.path.dirname(__file__), "origins.py"))
finder = origins["Finder"]()
top_level = runpy.run_path(os.path.join(os.path.dirname(__file__), "distribution.py"))["top_level"]


def matching(folder: str, pattern: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True)


def folder_of(package: str) -> str | None:
    file, folders = finder.find(package)
    is_by_file = folders or "." not in package
    folder = os.path.dirname(file) if file and is_by_file else next(filter(os.path.isdir, folders), None)
    return os.path.realpath(folder) if folder else None


def split_package(package: str, folder: str) -> tuple[str, str]:
    """The folders that the package's Python files and its libraries are really imported from.

    Of several, the first that is no site-packages wins for the Python files: a checkout is what gets edited.
    """
    site_packages = os.path.realpath(os.path.join(sysconfig.get_path("platlib"), *package.split(".")))
    homes: dict[bool, list[str]] = {True: [], False: []}
    for place in dict.fromkeys([folder, *map(os.path.realpath, finder.find(package)[1]), site_packages]):
        for path in sorted(matching(place, "**/*.*")):
            inside = os.path.relpath(path, place)
            origin = origins["module_of"](package, inside) and finder.origin(package, inside)
            if origin:
                home = origin.rsplit("/", inside.count("/") + 1)[0]
                homes[origin.endswith(".py")].append(os.path.realpath(home))
    elsewhere = (home for home in homes[True] if home != site_packages)
    sources = next(elsewhere, folder) if folder == site_packages else folder
    return sources, homes[False][0] if homes[False] and sources not in homes[False] else sources


def constants(path: str) -> dict[str, Any]:
    """The literal assignments in a version file."""
    values = {}
    if os.path.isfile(path):
        with open(path, "rb") as stream:
            statements = ast.parse(stream.read()).body
        for node in statements:
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    values[getattr(target, "id", "")] = node.value.value
    return values


def distribution_of(package: str, home: str) -> str | None:
    """The .dist-info folder that installed the package, which is imported from `home`."""
    top = package.split(".")[0]
    for parent in [home, *sys.path]:
        for info in matching(parent, "*.dist-info"):
            if os.path.basename(info).split("-")[0].lower() == top.lower():
                return info
    for record in matching(home, "*.dist-info/RECORD"):
        with open(record, encoding="utf-8") as stream:
            if any(line.startswith((f"{top}/", f"{top}.")) for line in stream):
                return os.path.dirname(record)
    # An editable install, or one by `setup.py install`.
    for parent in sys.path:
        for listing in matching(parent, "*.*-info/top_level.txt"):
            with open(listing, encoding="utf-8") as stream:
                if top in stream.read().split():
                    return os.path.dirname(listing)
    return None


def describe_package(package: str, consulted: list[str]) -> dict[str, Any]:
    rebuilds = origins["silence_rebuilding_hooks"](package)
    folder = libraries = folder_of(package)
    has_hooks = origins["has_hooks"]() or len(finder.find(package)[1]) > 1
    is_module = not finder.find(package)[1]
    if folder and has_hooks and not is_module:
        folder, libraries = split_package(package, folder)
    info = libraries and distribution_of(package, libraries if is_module else libraries[: -len(package) - 1])
    stamped = constants(f"{folder}/_version.py") if folder and not is_module else {}
    version, commit = stamped.get("__version__"), stamped.get("__commit_id__")
    if info:
        distribution = importlib.metadata.Distribution.at(info)
        version = distribution.version
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        commit = origin.get("vcs_info", {}).get("commit_id") or commit
        consulted += [info, f"{info}/RECORD", f"{info}/METADATA"]
    if folder:
        consulted.append(f"{folder}/_version.py")
    return {
        "package_folder": folder,
        "is_module": is_module,
        "top_level": top_level(distribution) if info else [],
        "library_folder": libraries if libraries != folder else None,
        "has_hooks": has_hooks,
        "rebuilds_on_import": rebuilds,
        "package_version": version,
        "wheel_record": f"{info}/RECORD" if info and info.endswith(".dist-info") else None,
        "commit": re.sub("^g", "", commit) if isinstance(commit, str) else None,
    }


def describe_torch(consulted: list[str]) -> dict[str, Any] | None:
    folder = folder_of("torch")
    if not folder:
        return None
    consulted.append(f"{folder}/version.py")
    stamped = constants(f"{folder}/version.py")
    # Some vendors mark their build in the metadata only.
    info = distribution_of("torch", os.path.dirname(folder))
    version = importlib.metadata.Distribution.at(info).version if info else stamped.get("__version__", "")
    return {"folder": folder, "version": version, "hip": stamped.get("hip"), "cuda": stamped.get("cuda")}


def main() -> None:
    question = json.load(sys.stdin)
    if question["directory"]:
        sys.path.insert(0, question["directory"])
    settings = os.path.join(sys.prefix, "pyvenv.cfg")
    consulted = [sys.executable, settings, site.getusersitepackages(), *sys.path]
    for folder in sys.path:
        consulted += [*matching(folder, "*.pth"), *matching(folder, "*editable*.py")]
        consulted.append(os.path.join(folder, question["package"].split(".")[0], "__init__.py"))
    answer = {
        "executable": sys.executable,
        "version": platform.python_version(),
        "site_packages": os.path.realpath(sysconfig.get_path("platlib")),
        "include": sysconfig.get_path("include"),
        "search_path": sys.path,
        "suffixes": importlib.machinery.EXTENSION_SUFFIXES,
        "cache_tag": sys.implementation.cache_tag,
        "torch": describe_torch(consulted),
        **describe_package(question["package"], consulted),
        "consulted": consulted,
    }
    print("\nbuildkit-answer", json.dumps(answer))


if __name__ == "__main__":
    main()

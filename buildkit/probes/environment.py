"""Says where this Python finds the package and torch, without importing either."""

from __future__ import annotations

import ast
import glob
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import site
import sys
import sysconfig
from typing import Any


def folder_of(package: str) -> str | None:
    top, *rest = package.split(".")
    spec = importlib.util.find_spec(top)
    for location in (spec and spec.submodule_search_locations) or ():
        if os.path.isdir(folder := os.path.join(location, *rest)):
            return os.path.realpath(folder)
    return None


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


def distribution_of(package: str, folder: str) -> str | None:
    """The .dist-info folder that installed the package."""
    top = package.split(".")[0]
    home = folder[: -len(package) - 1]
    for parent in [home, *sys.path]:
        for info in glob.glob(os.path.join(glob.escape(parent), "*.dist-info")):
            if os.path.basename(info).split("-")[0].lower() == top.lower():
                return info
    for record in glob.glob(os.path.join(glob.escape(home), "*.dist-info", "RECORD")):
        with open(record, encoding="utf-8") as stream:
            if any(line.startswith(f"{top}/") for line in stream):
                return os.path.dirname(record)
    return None


def describe_package(package: str, consulted: list[str]) -> dict[str, Any]:
    folder = folder_of(package)
    info = folder and distribution_of(package, folder)
    stamped = constants(f"{folder}/_version.py") if folder else {}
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
        "package_version": version,
        "wheel_record": f"{info}/RECORD" if info else None,
        "commit": re.sub("^g", "", commit) if isinstance(commit, str) else None,
    }


def describe_torch(consulted: list[str]) -> dict[str, Any] | None:
    folder = folder_of("torch")
    if not folder:
        return None
    consulted.append(f"{folder}/version.py")
    stamped = constants(f"{folder}/version.py")
    # Some vendors mark their build in the metadata only.
    info = distribution_of("torch", folder)
    version = importlib.metadata.Distribution.at(info).version if info else stamped.get("__version__", "")
    return {"folder": folder, "version": version, "hip": stamped.get("hip"), "cuda": stamped.get("cuda")}


def main() -> None:
    question = json.load(sys.stdin)
    if question["directory"]:
        sys.path.insert(0, question["directory"])
    consulted = [
        sys.executable,
        os.path.join(sys.prefix, "pyvenv.cfg"),
        site.getusersitepackages(),
        *sys.path,
    ]
    for folder in sys.path:
        consulted += glob.glob(os.path.join(glob.escape(folder), "*.pth"))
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

"""Asks CMake's File API what the project installs, and which files the configure read."""

import json
import os
from pathlib import Path
from typing import Any

from msgspec import Struct

_CLIENT = "client-buildkit"
_REPLIES = ".cmake/api/v1/reply"
_QUERIES = ("codemodel-v2", "cmakeFiles-v1", "cache-v2")
_DEFAULT_COMPONENT = "Unspecified"


class Component(Struct):
    """An install component."""

    name: str
    # The CMake targets to build for it, each with the file that it makes, if any.
    targets: dict[str, str | None] = {}
    # The other files, and the folders with a trailing slash, that it installs.
    copies: list[str] = []
    # The files that install(SCRIPT) runs.
    scripts: list[str] = []
    # Where its libraries go, as far as that is known before they are built.
    libraries: list[str] = []
    # False for a library that no rule installs, and that stands for itself.
    has_rules: bool = True


class Reply:
    """The answers in a configured build tree."""

    def __init__(self, build: Path) -> None:
        files = _read(build, max((build / _REPLIES).glob("index-*.json")).name)["reply"][_CLIENT]
        self._build = build
        self._answers = {query: _read(build, files[query]["jsonFile"]) for query in _QUERIES}

    def cmake_inputs(self) -> list[str]:
        answer = self._answers["cmakeFiles-v1"]
        paths = (entry["path"] for entry in answer["inputs"] if not entry.get("isCMake"))
        return [os.path.normpath(os.path.join(answer["paths"]["source"], path)) for path in paths]

    def cache(self) -> dict[str, str]:
        return {entry["name"]: entry["value"] for entry in self._answers["cache-v2"]["entries"]}

    def components(self) -> dict[str, Component]:
        """The components by every name that a user may call one: its own, and those of its libraries."""
        found = self.install_components()
        aliases = {name: component for component in found.values() for name in component.targets}
        if _DEFAULT_COMPONENT in found and found[_DEFAULT_COMPONENT].targets:
            del found[_DEFAULT_COMPONENT]
        return aliases | found

    def install_components(self) -> dict[str, Component]:
        model = self._answers["codemodel-v2"]
        configuration, top = model["configurations"][0], model["paths"]["source"]
        targets = {target["id"]: target for target in configuration["targets"]}
        found: dict[str, Component] = {}
        scripts = []
        for directory in configuration["directories"]:
            for installer in _read(self._build, directory["jsonFile"])["installers"]:
                if script := installer.get("scriptFile"):
                    scripts.append(os.path.normpath(os.path.join(top, script)))
                if installer.get("isForAllComponents"):
                    continue
                component = found.setdefault(installer["component"], Component(installer["component"]))
                if target := targets.get(installer.get("targetId")):
                    artifact = _read(self._build, target["jsonFile"])["artifacts"][0]["path"]
                    component.targets[target["name"]] = os.path.normpath(self._build / artifact)
                    if ".so" in os.path.basename(artifact):
                        component.libraries.append(f"{installer['destination']}/{os.path.basename(artifact)}")
                elif installer["type"] in ("file", "directory"):
                    for path in installer["paths"]:
                        source = os.path.join(top, path["from"] if isinstance(path, dict) else path)
                        slash = "/" if installer["type"] == "directory" else ""
                        component.copies.append(os.path.normpath(source) + slash)
        for target in targets.values():
            if target["name"] in found:
                found[target["name"]].targets.setdefault(target["name"], None)
        for component in found.values():
            component.scripts = scripts
        return found

    def libraries(self) -> dict[str, Component]:
        """Each shared library, as a component of its own."""
        found = {}
        for target in self._answers["codemodel-v2"]["configurations"][0]["targets"]:
            details, name = _read(self._build, target["jsonFile"]), target["name"]
            if details["type"] in ("MODULE_LIBRARY", "SHARED_LIBRARY"):
                path = os.path.normpath(self._build / details["artifacts"][0]["path"])
                found[name] = Component(name, {name: path}, libraries=[path], has_rules=False)
        return found


def _read(build: Path, name: str) -> Any:
    return json.loads((build / _REPLIES / name).read_bytes())


def request(build: Path) -> None:
    folder = build / ".cmake/api/v1/query" / _CLIENT
    folder.mkdir(parents=True, exist_ok=True)
    for query in _QUERIES:
        (folder / query).touch()

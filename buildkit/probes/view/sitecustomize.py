"""Has this Python import the project from a view, and notes which copy of each library it loads.

A finder does that, since the current folder and an editable install's hook both come before PYTHONPATH.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from typing import Any

_HERE = os.path.dirname(__file__)


class ViewFinder:
    def __init__(self, view: dict[str, Any]) -> None:
        self._view = view
        self._below = tuple(f"{module}." for module in view["modules"])

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name.startswith(self._below):
            return PathFinder.find_spec(name, path)
        if name not in self._view["modules"]:
            return None
        self.note("view", name)
        parent = os.path.join(self._view["root"], *name.split(".")[:-1])
        spec = PathFinder.find_spec(name, [parent])
        if spec and spec.origin is None:  # A namespace package would look along sys.path again.
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        return spec

    def find_distributions(self, context: Any = None) -> list[Any]:
        """The project's metadata, which the view has if its entry points have changed."""
        from importlib import metadata

        found = map(metadata.Distribution.at, self._view["metadata"])
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        return [each for each in found if wanted in ("", each.metadata["Name"].lower().replace("-", "_"))]

    def note(self, whose: str, what: str) -> None:
        with contextlib.suppress(OSError), open(self._view["log"], "a") as log:
            log.write(json.dumps([whose, what]) + "\n")

    def watch(self, owner: type, name: str, path_of: Callable[..., object]) -> None:
        """Has a method that loads a library note whose copy that is."""
        original = getattr(owner, name)

        def load(*args: Any, **kwargs: Any) -> Any:
            path = str(path_of(*args, **kwargs))
            real = os.path.realpath(path)
            if real.startswith(self._view["root"] + "/"):
                self.note("view", path)
            elif real.endswith(tuple(self._view["other_copies"])):
                self.note("other", real)
            return original(*args, **kwargs)

        setattr(owner, name, load)


def enter(view: dict[str, Any]) -> None:
    finder = ViewFinder(view)
    for name in sys.modules.keys() & view["modules"]:  # A .pth file has imported it already.
        if file := getattr(sys.modules[name], "__file__", None):
            finder.note("other", file)
    sys.meta_path.insert(0, finder)
    finder.watch(ExtensionFileLoader, "create_module", lambda self, _: self.path)
    finder.watch(ctypes.CDLL, "__init__", lambda self, name=None, *_, **__: name)


def _run_the_one_that_this_hides() -> None:
    later = sys.path[sys.path.index(_HERE) + 1 :]
    spec = PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    if given := os.environ.get("BUILDKIT_VIEW"):
        enter(json.loads(given))
    _run_the_one_that_this_hides()

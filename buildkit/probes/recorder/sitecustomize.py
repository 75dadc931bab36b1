"""Waits for the project to be loaded, and then has its calls recorded. It imports nothing slow until then."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any

_HERE = os.path.dirname(__file__)


def _is_ours(path: str, wanted: dict[str, Any]) -> bool:
    """Whether a library is the project's, by its name and its folder: torch has a `_C` of its own."""
    if wanted["libraries"]:
        return os.path.abspath(path).endswith(tuple(wanted["libraries"])) and "/torch/_C." not in path
    return os.path.realpath(path).startswith(wanted["package"])


@functools.cache
def _probe(name: str) -> Any:
    probes = os.path.join(os.path.dirname(_HERE), "ops")
    sys.path.append(probes)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(probes)


def _can_record(wanted: dict[str, Any]) -> bool:
    # The folder is gone if this process has outlived the recording.
    return os.path.isdir(wanted["folder"]) and bool(importlib.util.find_spec("torch"))


def _watch_modules(loader: Any, wanted: dict[str, Any]) -> None:
    """Has each module's functions watched as soon as it is imported, before another can take them from it."""
    execute = loader.exec_module
    named = [name.split(":") for name in wanted["functions"]]

    def execute_and_spy(self: Any, module: Any) -> None:
        execute(self, module)
        paths = [path for name, path in named if name == module.__name__]
        is_extension = loader is importlib.machinery.ExtensionFileLoader and _is_ours(self.path, wanted)
        may_launch = (
            "triton.runtime.jit" in sys.modules and module.__name__.partition(".")[0] in wanted["modules"]
        )
        if (paths or is_extension or may_launch) and _can_record(wanted):
            functions = _probe("function_recorder")
            for path in paths:
                functions.spy_on_named(module, path, wanted)
            if is_extension:
                names = functions.spy_on_extension(module, wanted)
                _probe("ops_recorder").note_loaded(self.path, names, wanted)
            elif may_launch:
                functions.spy_on_launchers(module, wanted)

    loader.exec_module = execute_and_spy


def _watch(owner: type, name: str, path_of: Callable[..., object], wanted: dict[str, Any]) -> None:
    original = getattr(owner, name)

    def load(*args: Any, **kwargs: Any) -> Any:
        path = str(path_of(*args, **kwargs))
        if not (_is_ours(path, wanted) and _can_record(wanted)):
            return original(*args, **kwargs)
        with _probe("ops_recorder").spying_on_new_ops(path, wanted):
            return original(*args, **kwargs)

    setattr(owner, name, load)


def _run_the_one_that_this_hides() -> None:
    later = sys.path[sys.path.index(_HERE) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    if given := os.environ.get("BUILDKIT_RECORDING"):
        wanted = json.loads(given)
        for step in ("create_module", "exec_module"):
            _watch(importlib.machinery.ExtensionFileLoader, step, lambda self, _: self.path, wanted)
        for loader in (importlib.machinery.SourceFileLoader, importlib.machinery.ExtensionFileLoader):
            _watch_modules(loader, wanted)
        _watch(ctypes.CDLL, "__init__", lambda self, name=None, *_, **__: name, wanted)
    _run_the_one_that_this_hides()

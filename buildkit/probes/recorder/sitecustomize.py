"""Waits for the extension to be loaded, and then has its ops recorded. It imports nothing slow until then."""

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
    """Whether a library is the project's. By its folder too: torch has a `_C` of its own."""
    if wanted["libraries"]:
        return os.path.abspath(path).endswith(tuple(wanted["libraries"])) and "/torch/_C." not in path
    return os.path.realpath(path).startswith(wanted["package"])


@functools.cache
def _recorder() -> Any:
    probes = os.path.join(os.path.dirname(_HERE), "ops")
    sys.path.append(probes)
    try:
        return importlib.import_module("ops_recorder")
    finally:
        sys.path.remove(probes)


def _watch(owner: type, name: str, path_of: Callable[..., object], wanted: dict[str, Any]) -> None:
    original = getattr(owner, name)

    def load(*args: Any, **kwargs: Any) -> Any:
        path = str(path_of(*args, **kwargs))
        if not (_is_ours(path, wanted) and importlib.util.find_spec("torch")):
            return original(*args, **kwargs)
        with _recorder().spying_on_new_ops(path, wanted):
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
        _watch(ctypes.CDLL, "__init__", lambda self, name=None, *_, **__: name, wanted)
    _run_the_one_that_this_hides()

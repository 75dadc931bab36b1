"""The user's own function that stands in for build A, as `reference` under `[check]` names it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from function_replay import Function

# By name, the project's modules that references have imported: the file of each, and its ctime then.
_imported: dict[str, tuple[str, int]] = {}


@contextlib.contextmanager
def standing_for(op: Any, name: str, folder: str, count: int) -> Iterator[Any]:
    """The reference, to be called in the block as `op` is. It gets the call's `count` arguments in their order."""
    if folder not in sys.path:
        sys.path.append(folder)
    _forget_if_edited()
    before, (module, _, function) = set(sys.modules), name.partition(":")
    # Python would trust bytecode after an edit that keeps the size within the second.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        found = getattr(importlib.import_module(module), function)
        is_function = isinstance(op, Function)
        yield Function(found, count) if is_function else lambda **arguments: found(*arguments.values())
    finally:
        sys.dont_write_bytecode = writes_none
        for new in sys.modules.keys() - before:
            path = getattr(sys.modules[new], "__file__", None) or ""
            if path.startswith(f"{folder}/") and path.endswith(".py") and "/site-packages/" not in path:
                _imported[new] = path, _changed_at(path)


def _forget_if_edited() -> None:
    """Has the modules imported anew once one has changed: in a watch, a worker outlives many saves."""
    if any(_changed_at(path) != then for path, then in _imported.values()):
        for name in _imported:
            sys.modules.pop(name, None)
        _imported.clear()
        importlib.invalidate_caches()


def _changed_at(path: str) -> int:
    return os.stat(path).st_ctime_ns if os.path.exists(path) else 0

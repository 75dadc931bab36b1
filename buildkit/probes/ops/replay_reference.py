"""The user's own function that stands in for build A, as `reference` under `[check]` names it."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from function_replay import Function

# By its module's name, the source that a reference was made from.
_sources: dict[str, str | None] = {}


def standing_for(op: Any, name: str, folder: str, count: int) -> Any:
    """The reference, to be called as `op` is. It gets the call's `count` arguments in their order."""
    if folder not in sys.path:
        sys.path.append(folder)
    module, _, function = name.partition(":")
    found = getattr(_up_to_date(module), function)
    if isinstance(op, Function):
        return Function(found, count)
    return lambda **arguments: found(*arguments.values())


def _up_to_date(name: str) -> Any:
    """Imports a module, and runs it again if it was edited since: in a watch, a worker outlives many saves."""
    module: Any = importlib.import_module(name)
    source = module.__loader__.get_source(name)
    if _sources.setdefault(name, source) != source:
        # `reload` would trust bytecode whose source has the same size and second.
        exec(compile(source, module.__file__, "exec"), vars(module))
        _sources[name] = source
    return module

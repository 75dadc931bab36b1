"""Which of a Triton kernel's code a launch has used, or has failed on. On a card, Python runs none of it."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import os
import types
from typing import Any

# A file and a line in it.
Line = tuple[str, int]


@functools.cache
def follow_compiles() -> None:
    """Has each compiled kernel keep the statements that the front end visited. It skips what a constexpr rules out."""
    visited: set[Line] = set()
    # vLLM puts a placeholder where there is no Triton.
    with contextlib.suppress(ImportError, AttributeError):
        generator = importlib.import_module("triton.compiler.code_generator").CodeGenerator
        compiled = importlib.import_module("triton.compiler").CompiledKernel
        visit, construct = generator.visit, compiled.__init__

        def noting(self: Any, node: Any) -> Any:
            # Triton makes up statements that have no line.
            with contextlib.suppress(AttributeError):
                if isinstance(node, ast.stmt):
                    visited.add((self.file_name, self.begin_line + node.lineno))
            return visit(self, node)

        def keeping(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            self.buildkit_lines = set(visited)
            visited.clear()

        generator.visit, compiled.__init__ = noting, keeping
        os.environ["TRITON_ALWAYS_COMPILE"] = "1"  # A kernel from its cache would show none.


def lines_in(compiled: Any) -> set[Line]:
    """The lines that went into a compiled kernel. Empty if that is not known."""
    return getattr(compiled, "buildkit_lines", set())


def complaint(error: Any) -> str:
    """What Triton's front end has refused, and in which statement. For any other error it is empty."""
    # Each function on the way to the statement wraps the error in one of its own.
    while hasattr(error.__cause__, "error_message"):
        error = error.__cause__
    with contextlib.suppress(AttributeError, IndexError):
        statement = error.src.splitlines()[error.node.lineno - 1].strip()
        return f"`{statement}`: {error.error_message or error.__cause__}"
    return ""


def with_helpers(kernel: Any) -> set[types.CodeType]:
    """The code of a kernel and of all that it may call."""
    found, waiting = set(), [kernel]
    for each in waiting:
        while type(each).__module__.startswith("triton.") and hasattr(each, "fn"):
            each = each.fn
        code = getattr(each, "__code__", None)
        if code and code not in found:
            found.add(code)
            named = [each.__globals__.get(name) for name in code.co_names]
            scopes = (vars(module) for module in list(named) if isinstance(module, types.ModuleType))
            named += [scope.get(name) for scope in scopes for name in code.co_names]
            waiting += [value for value in named if type(value).__module__.startswith("triton.")]
    return found

"""Calls recorded functions in a view, and sees which of the package's Python code and files they use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import os
import runpy
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import early_import
import function_values
import ops_calls


class Function:
    """A function as the judge takes an op: it is called with the recorded arguments, by name."""

    def __init__(self, function: Any, positional: int) -> None:
        self._function, self._positional = function, positional

    def bound(self, arguments: dict[str, Any]) -> functools.partial[Any]:
        values = {name: function_values.unboxed(value) for name, value in arguments.items()}
        args = [values.pop(name) for name in list(values)[: self._positional]]
        return functools.partial(self._function, *args, **values)

    def __call__(self, /, **arguments: Any) -> dict[str, Any]:
        """What it returns, and what it has changed in a container that it was given. Each part has a name."""
        call = self.bound(arguments)
        results = dict(_leaves("the result", call()))
        given = [*call.args, *call.keywords.values()]
        for number, (name, before) in enumerate(arguments.items()):
            if _is_mutable(before) and _plain(name, given[number]) != _plain(
                name, function_values.unboxed(before)
            ):
                results.update(_leaves(f"what is left in {name}", given[number]))
        return results


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    try:
        return function_values.leaves(name, function_values.Boxer(may_name_files=True).boxed(value))
    except ops_calls.Unsupported as reason:
        raise ops_calls.Unsupported(f"{name} {reason}") from None


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list) or (
        isinstance(value, ops_calls.Box) and value.kind not in ("ndarray", "bytes")
    )


def _plain(name: str, value: Any) -> object:
    """A container without the content of its arrays, which the judge watches by itself."""
    if type(value) is bytearray:
        return value
    return [
        (place, each.data_ptr() if hasattr(each, "data_ptr") else repr(each))
        for place, each in _leaves(name, value)
    ]


class View:
    """The version of the package that this process imports, and what has been used of it."""

    def __init__(self, variables: dict[str, str], checkout: str, folder: str) -> None:
        os.environ.update(variables)
        described = json.loads(variables["BUILDKIT_VIEW"])
        self._root, self._checkout, self._folder = described["root"] + "/", checkout, folder
        runpy.run_path(os.path.join(os.path.dirname(os.path.dirname(__file__)), "view", "sitecustomize.py"))[
            "enter"
        ](described)
        sys.path.append(checkout)
        sys.dont_write_bytecode = True  # A module may be the checkout's own.
        os.chdir(folder)  # Whatever a function writes by a relative name ends with the worker.
        self._opened: set[str] = set()
        self._ran: set[Any] = set()
        self._launched: dict[int, Any] = {}
        self._early: early_import.EarlyImport | None = None
        # How long each function's module took to import, and the files of the functions and their kernels.
        self._import_seconds: dict[str, float] = {}
        self._kernel_files: set[str] = set()
        self._constants: dict[str, Any] = {}
        self._has_compiled = False
        sys.addaudithook(self._on_event)

    def plan_early_import(self) -> dict[str, Any]:
        """What another version's process should import ahead, and at which files it should wait."""
        files = {name: _file_of(module) for name, module in list(sys.modules.items())}
        own = [name for name, file in files.items() if file.startswith(self._root)]
        # A kernel's constant may be defined in any module that has it under that name.
        holders = (
            files[module]
            for module in own
            for name, value in self._constants.items()
            if vars(sys.modules[module]).get(name) is value
        )
        likely = (each for each in {*self._kernel_files, *holders} if each.startswith(self._root))
        return {
            # The slowest first, as only what comes before the first likely file is imported ahead.
            "modules": sorted(self._import_seconds, key=self._import_seconds.__getitem__, reverse=True),
            "libraries": [name for name, file in files.items() if "-packages/" in file and name not in own],
            "likely": [each.removeprefix(self._root) for each in likely],
            "uses_triton": self._has_compiled,
        }

    def import_early(self, modules: list[str], likely: list[str], wait: Callable[[], list[str]]) -> None:
        """`wait` returns the files that were then edited. It is an error if one had been read."""
        is_stale = False

        def wait_and_check() -> None:
            nonlocal is_stale
            edited = wait()
            is_stale = not (self._opened.isdisjoint(edited) and early.has_run_the_same())
            if is_stale:
                raise SystemExit
            sys.settrace(self._on_call)

        early = self._early = early_import.EarlyImport([self._root + each for each in likely], wait_and_check)
        try:
            early.run(modules)
        finally:
            sys.settrace(None)
            if is_stale:  # The package may have caught the exception.
                raise ops_calls.Unsupported("an edited file was read too early")

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Notes the Python functions that run in the block, besides those that an early import has run."""
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(None)

    def function(self, call: dict[str, Any], arguments: dict[str, Any], trusted: list[str]) -> Function:
        """Imports a call's function. A recording may name only the project's, unless the user `trusted` it."""
        module, _, path = call["op"].partition(":")
        if call["op"] not in trusted and not self._is_the_project_s(module):
            raise ops_calls.Unsupported(f"{module} is not the project's: to run it, give --op {call['op']}")
        start = time.monotonic()
        found = functools.reduce(getattr, path.split("."), _imported(module))
        if code := getattr(inspect.unwrap(found), "__code__", None):
            self._import_seconds.setdefault(module, time.monotonic() - start)
            self._kernel_files.add(code.co_filename)
        if call["op"] not in trusted and not self._is_the_project_s(
            getattr(found, "__module__", None) or module
        ):
            raise ops_calls.Unsupported(f"{path} is not the project's: to run it, give --op {call['op']}")
        for name in filter(self._is_the_project_s, set(function_values.classes_in(list(arguments.values())))):
            importlib.import_module(name)
        return Function(found, call["positional"])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the Python functions that run in the block, and the Triton kernels that are launched."""

        def on_event(frame: types.FrameType, event: str, result: Any) -> None:
            code = frame.f_code
            if event == "call":
                self._on_call(frame)
            elif event == "return" and code.co_name == "run" and "/triton/runtime/" in code.co_filename:
                self._follow(frame.f_locals.get("self"))
                if hasattr(result, "asm"):
                    self._launched[id(result)], self._has_compiled = result, True

        self._ran, self._launched = set(), {}
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def used(self) -> dict[str, Any]:
        """What the last block ran and launched, and all files that were opened so far. Paths are the wheel's."""
        own = (code for code in self._ran if code.co_filename.startswith(self._root))
        places = {
            (code.co_filename.removeprefix(self._root), code.co_firstlineno)
            for code in own
            if code.co_name != "<module>"
        }
        self._ran = set()
        return {
            "places": sorted(places),
            "opened": sorted(self._opened),
            "binaries": list(map(self._saved, self._launched.values())),
        }

    def _saved(self, kernel: Any) -> tuple[str, str, int]:
        path, arch = os.path.join(self._folder, f"{kernel.hash}.kernel"), kernel.metadata.target.arch
        with open(path, "wb") as stream:
            stream.write(kernel.kernel)
        return path, arch if isinstance(arch, str) else f"sm_{arch}", kernel.metadata.shared

    def _follow(self, kernel: Any) -> None:
        """Notes the code of a Triton kernel and of all that it may call. On a card, Python runs none of it."""
        found, waiting = set(), [kernel]
        for each in waiting:
            while type(each).__module__.startswith("triton.") and hasattr(each, "fn"):
                each = each.fn
            code = getattr(each, "__code__", None)
            if not code or code in found:
                continue
            found.add(code)
            named = (each.__globals__.get(name) for name in code.co_names)
            scopes = [each.__globals__, *(vars(one) for one in named if isinstance(one, types.ModuleType))]
            self._kernel_files.add(code.co_filename)
            for name, value in ((name, scope.get(name)) for scope in scopes for name in code.co_names):
                if type(value).__name__ == "constexpr":
                    self._constants[name] = value
                elif type(value).__module__.startswith("triton."):
                    waiting.append(value)
        self._ran |= found

    def _on_call(self, frame: types.FrameType, *_: Any) -> None:
        if frame.f_code.co_filename.startswith(self._root):
            self._ran.add(frame.f_code)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._early and self._early.intercepts(event, arguments):
            return
        if event == "open" and isinstance(arguments[0], (str, os.PathLike)):
            path = os.path.normpath(arguments[0])
        elif event == "exec":  # An import may read only the bytecode.
            path = getattr(arguments[0], "co_filename", "")
        else:
            return
        if isinstance(path, str) and path.startswith(self._root):
            self._opened.add(path.removeprefix(self._root))

    def _is_the_project_s(self, module: str) -> bool:
        top = module.partition(".")[0]
        spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        own = (each for each in places if "/site-packages/" not in each.removeprefix(self._root))
        return any(each.startswith((self._root, f"{self._checkout}/")) for each in own)


def _imported(module: str) -> Any:
    """A module, also one that an extension has made itself and that has no file."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        parent, _, name = module.rpartition(".")
        if not (parent and hasattr(_imported(parent), name)):
            raise
        return getattr(_imported(parent), name)


def _file_of(module: Any) -> str:
    """Asks no lazy module for an attribute, which would load it."""
    return (
        str(object.__getattribute__(module, "__dict__").get("__file__"))
        if isinstance(module, types.ModuleType)
        else ""
    )

"""Calls recorded functions in a view, and sees which of the package's files they open."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import importlib.util
import json
import os
import runpy
import sys
import types
from collections.abc import Iterator
from typing import Any

import function_usage
import function_values
import ops_calls

# Stands for the view's folder in a variable.
_ANY_VIEW = "<view>"
_VIEW_PROBE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "view", "sitecustomize.py")


class Function:
    """A function as the judge takes an op: it is called with the recorded arguments, by name."""

    def __init__(self, function: Any, positional: int) -> None:
        self._function, self._positional = function, positional

    def bound(self, arguments: dict[str, Any]) -> functools.partial[Any]:
        values = {name: function_values.unboxed(value) for name, value in arguments.items()}
        args = [values.pop(name) for name in list(values)[: self._positional]]
        return functools.partial(self._function, *args, **values)

    def __call__(self, /, **arguments: Any) -> dict[str, Any]:
        """Calls it. Returns, part by part, its result and each container that it was given and has changed."""
        call = self.bound(arguments)
        returned = call()
        results = {} if returned is None else dict(_leaves("the result", returned))
        given = [*call.args, *call.keywords.values()]
        for (name, before), after in zip(arguments.items(), given):  # noqa: B905
            if _is_mutable(before) and _plain(name, after) != _plain(name, function_values.unboxed(before)):
                results.update(_leaves(f"what is left in {name}", after))
        return results


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    try:
        return function_values.leaves(name, function_values.Boxer(may_name_files=True).boxed(value))
    except ops_calls.Unsupported as reason:
        raise ops_calls.Unsupported(f"{name} {reason}") from None


def _is_mutable(value: Any) -> bool:
    if isinstance(value, ops_calls.Box):
        return value.kind not in ("ndarray", "bytes")
    return isinstance(value, list)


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
        self._root, self._checkout, self.folder = described["root"] + "/", checkout, folder
        runpy.run_path(_VIEW_PROBE)["enter"](described)
        sys.path.append(checkout)
        sys.dont_write_bytecode = True  # A module may be the checkout's own.
        os.chdir(folder)  # Whatever a function writes by a relative name ends with the worker.
        self._opened: set[str] = set()
        self.observer = function_usage.Observer(self._root, folder)
        self._modules: list[str] = []
        # The environment variables that the package has set: so far, by its last import, and in another version.
        self._variables: dict[str, str] = {}
        self._set_on_import: dict[str, str] = {}
        self._expected: dict[str, str] = {}
        sys.addaudithook(self._on_event)

    def what_to_import_ahead(self) -> dict[str, Any]:
        """What this process has needed besides the package, and the functions' modules."""
        files = {name: _file_of(module) for name, module in list(sys.modules.items())}
        return {
            "libraries": [
                name for name, file in files.items() if "-packages/" in file.removeprefix(self._root)
            ],
            "variables": self._set_on_import,
            "uses_triton": self.observer.has_compiled,
            "modules": self._modules,
        }

    def import_ahead(self, libraries: list[str], variables: dict[str, str]) -> None:
        """Imports what the package will, with the `variables` that it will have set by then."""
        self._expected, root = variables, self._root.rstrip("/")
        values = {name: each.replace(_ANY_VIEW, root) for name, each in variables.items()}
        with _keeping_all(), ops_calls.variables(**values):
            for name in libraries:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)

    def import_edit(self, modules: list[str], edited: list[str]) -> None:
        """Imports the package after `import_ahead`. It fails if that read an edited file, or had other variables."""
        was_read = not self._opened.isdisjoint(edited)
        importlib.invalidate_caches()
        self.observer.edited = edited
        with _keeping_all(), self.observer.watching():
            for name in modules:
                _imported(name)
        if was_read or self._variables != self._expected:
            raise ops_calls.Unsupported("the libraries were imported for another version")

    def function(self, call: dict[str, Any], arguments: dict[str, Any], trusted: list[str]) -> Function:
        """Imports a call's function. A recording may name only the project's, unless the user `trusted` it."""
        module, _, path = call["op"].partition(":")

        def require_own(name: str, home: str) -> None:
            if call["op"] not in trusted and not self._is_the_project_s(home):
                raise ops_calls.Unsupported(f"{name} is not the project's: to run it, give --op {call['op']}")

        require_own(module, module)
        with _keeping_all() if module not in self._modules else contextlib.nullcontext():
            found = functools.reduce(getattr, path.split("."), _imported(module))
        if module not in self._modules:
            self._modules.append(module)
            self._set_on_import = dict(self._variables)
        require_own(path, getattr(found, "__module__", None) or module)
        for name in filter(self._is_the_project_s, set(function_values.classes_in(list(arguments.values())))):
            importlib.import_module(name)
        return Function(found, call["positional"])

    def used(self) -> dict[str, Any]:
        """What has run since the last time, and all files that were opened so far."""
        return self.observer.take() | {"opened": sorted(self._opened)}

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.putenv" and self._is_called_by_the_package():
            name, value = map(os.fsdecode, arguments)
            self._variables[name] = value.replace(self._root.rstrip("/"), _ANY_VIEW)
        if event == "open" and isinstance(arguments[0], (str, os.PathLike)):
            path = os.path.normpath(arguments[0])
        elif event == "exec":  # An import may read only the bytecode.
            path = getattr(arguments[0], "co_filename", "")
        else:
            return
        if isinstance(path, str) and path.startswith(self._root):
            self._opened.add(path.removeprefix(self._root))

    def _is_called_by_the_package(self) -> bool:
        """Whether the package has caused this audit event, through any functions of `os.environ`."""
        frame: Any = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        return bool(frame.f_code.co_filename.startswith(self._root))

    def _is_the_project_s(self, module: str) -> bool:
        top = module.partition(".")[0]
        spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        own = (each for each in places if "/site-packages/" not in each.removeprefix(self._root))
        return any(each.startswith((self._root, f"{self._checkout}/")) for each in own)


@contextlib.contextmanager
def _keeping_all() -> Iterator[None]:
    """Spares an import the collector, which would take a third of its time and find next to nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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
    """A module's file. It is read from the module's dict, as asking a lazy module would load it."""
    is_module = isinstance(module, types.ModuleType)
    return str(object.__getattribute__(module, "__dict__").get("__file__")) if is_module else ""

"""Puts spies on functions: an extension module's, those that launch Triton kernels, and those that the user names."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import function_values
import ops_calls
import ops_recorder
import torch

_NO_RESULT = "it takes no array and returns nothing, so it has no result to judge"
_RELAY = """def outer({cells}):
    def relay(*args, **kwargs):
        return {spy}(*args, **kwargs)
        return [{cells}]
    return relay
"""
_is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


class _Running(threading.local):
    # The first of the recorded functions that this thread is in.
    outermost = ""


_running = _Running()


class Spy:
    """Stands for a function, and hands its calls to the recorder.

    It `is_indirect` if the function only calls a launcher. Then calls with no array to keep are passed over.
    """

    def __init__(
        self,
        name: str,
        function: Any,
        wanted: dict[str, Any],
        *,
        is_launcher: bool = False,
        is_indirect: bool = False,
    ) -> None:
        self._name, self.__wrapped__, self._wanted = name, function, wanted
        self._is_launcher, self._is_indirect = is_launcher, is_indirect
        self._parameters, self._was_called = _positional_names(function), False
        self.__doc__, self.__module__ = function.__doc__, name.partition(":")[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return self._name.partition(":")[2]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return self.__wrapped__(*args, **kwargs)
        named, lacks = self._boxed(args, kwargs)
        has_arrays = any(True for _ in ops_calls.tensors_in(list(named.values())))
        if self._is_indirect and not has_arrays:
            return self.__wrapped__(*args, **kwargs)
        if lacks or has_arrays:
            forget = self._note(len(args), named, lacks)
            try:
                # A call that cannot be kept leaves its time to its caller, whose replay may judge it.
                return self.__wrapped__(*args, **kwargs) if lacks else self._run(args, kwargs)
            except Exception:  # It has no result, as when a test gives it bad input.
                if forget:
                    forget()
                raise
        result = self._run(args, kwargs)
        self._note(len(args), named, "" if result is not None and named else _NO_RESULT)
        return result

    def _run(self, args: Any, kwargs: Any) -> Any:
        times = ops_recorder.recorder_for(self._wanted).times
        if not self._was_called:
            self._was_called = True
            times.note_definition(self._name, self.__wrapped__)
        outer, _running.outermost = _running.outermost, _running.outermost or self._name
        try:
            return times.run(self._name, self.__wrapped__, args, kwargs)
        finally:
            _running.outermost = outer

    def _boxed(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], str]:
        """A call's arguments as data, by name; or none, and why they cannot be kept."""
        unnamed = (f"arg{number}" for number in range(len(self._parameters), len(args)))
        positional = zip([*self._parameters, *unnamed], args)  # noqa: B905
        boxer, named = function_values.Boxer(), {}
        for name, value in [*positional, *kwargs.items()]:
            try:
                named[name] = boxer.boxed(value)
            except (ops_calls.Unsupported, RecursionError) as reason:
                return {}, f"its argument {name} {reason}"
        return named, ""

    def _note(self, positional: int, named: dict[str, Any], lacks: str) -> Callable[[], None] | None:
        op = ops_calls.Schemaless(self._name, positional, lacks, self._is_launcher, _running.outermost)
        return ops_recorder.recorder_for(self._wanted).note(op, (), named)


def _positional_names(function: Any) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return []


def spy_on_extension(module: Any, wanted: dict[str, Any]) -> list[str]:
    """Watches the functions of an extension module and of its submodules. Returns the names of all."""
    found = []
    for name, value in list(vars(module).items()):
        if isinstance(value, types.ModuleType) and value.__name__ == f"{module.__name__}.{name}":
            found += [] if getattr(value, "__spec__", None) else spy_on_extension(value, wanted)
        elif _is_function_of(module, value) and not name.startswith("__"):
            found.append(f"{module.__name__}:{name}")
            if ops_recorder.is_wanted(found[-1], wanted):
                setattr(module, name, Spy(found[-1], value, wanted))
    return found


def _is_function_of(module: Any, value: Any) -> bool:
    # nanobind's and Cython's functions are of their own types.
    is_function = inspect.isbuiltin(value) or "_func" in type(value).__name__
    return is_function and getattr(value, "__module__", None) in (None, module.__name__)


def spy_on_named(module: Any, path: str, wanted: dict[str, Any]) -> None:
    *owners, last = path.split(".")
    owner = functools.reduce(lambda each, name: getattr(each, name, None), owners, module)
    function, name = getattr(owner, last, None), f"{module.__name__}:{path}"
    if isinstance(function, types.FunctionType):
        _spy_in_place(name, function, wanted)
    elif callable(function) and not isinstance(function, (type, Spy)):
        setattr(owner, last, Spy(name, function, wanted))


def spy_on_launchers(module: Any, wanted: dict[str, Any]) -> None:
    """Watches a module's functions that name a Triton kernel, and their callers in it, which may choose its tiles.

    One that imports its kernel is found by its first launch.
    """
    kernel = sys.modules["triton.runtime.jit"].KernelInterface
    if kernel.__getitem__.__module__ != __name__:
        _watch_launches(kernel, wanted)
    ops_recorder.recorder_for(wanted)  # Now, so that it sees every graph that is captured.
    scopes = [vars(each) for each in [module, *vars(module).values()] if _is_ours(each, wanted)]
    kernels = {
        name for scope in scopes for name, value in list(scope.items()) if issubclass(type(value), kernel)
    }
    functions = dict(_functions_in(module)) if kernels else {}
    is_indirect = False
    while found := [path for path, each in functions.items() if kernels.intersection(_names_in(each))]:
        for path in found:
            name = f"{module.__name__}:{path}"
            _spy_on_launcher(name, functions.pop(path), wanted, is_indirect=is_indirect)
        kernels, is_indirect = set(found), True


def _names_in(function: Any) -> tuple[str, ...]:
    return tuple(inspect.unwrap(function).__code__.co_names)


def _spy_on_launcher(name: str, function: Any, wanted: dict[str, Any], *, is_indirect: bool = False) -> None:
    if ops_recorder.is_wanted(name, wanted):
        _spy_in_place(name, function, wanted, is_launcher=True, is_indirect=is_indirect)


def _is_ours(module: Any, wanted: dict[str, Any]) -> bool:
    return type(module) is types.ModuleType and module.__name__.partition(".")[0] in wanted["modules"]


def _functions_in(module: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        members = vars(value).items() if issubclass(type(value), type) else ()
        for path, each in [(name, value), *((f"{name}.{own}", each) for own, each in members)]:
            function = each.__func__ if type(each) is staticmethod else each
            is_plain = type(function) is types.FunctionType and function.__module__ == module.__name__
            if is_plain and type(inspect.unwrap(function)) is types.FunctionType:
                yield path, function


def _watch_launches(kernel: Any, wanted: dict[str, Any]) -> None:
    """Has `kernel[grid]`, for any kernel of this class, put a spy on the function that it stands in."""
    index = kernel.__getitem__
    seen: set[Any] = set()

    def index_and_look(self: Any, grid: Any) -> Any:
        caller = sys._getframe(1)
        if (caller.f_code, id(self)) not in seen:
            seen.add((caller.f_code, id(self)))
            inner = self
            while hasattr(inner, "fn"):  # An autotuner holds a kernel, which holds a function.
                inner = inner.fn
            ops_recorder.recorder_for(wanted).times.note_definition(getattr(inner, "__name__", ""), inner)
            module = sys.modules.get(caller.f_globals.get("__name__", ""))
            for path, function in _functions_in(module) if _is_ours(module, wanted) else ():
                if function.__code__ is caller.f_code:
                    _spy_on_launcher(f"{caller.f_globals['__name__']}:{path}", function, wanted)
        return index(self, grid)

    kernel.__getitem__ = index_and_look


def _spy_in_place(name: str, function: Any, wanted: dict[str, Any], **kind: bool) -> None:
    """Gives a Python function other code, so that its calls are seen under every name that it has."""
    code = function.__code__
    is_lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
    is_relay = code.co_filename == __name__
    if is_lazy or is_relay:
        return
    original = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    vars(original).update(vars(function))
    spy = Spy(name, original, wanted, **kind)
    alias = f"_buildkit_spy_{id(function)}"
    function.__globals__[alias] = spy
    scope: dict[str, Any] = {}
    # The new code must have as many free variables as the old.
    exec(compile(_RELAY.format(spy=alias, cells=", ".join(code.co_freevars)), __name__, "exec"), scope)
    function.__code__ = scope["outer"](*code.co_freevars).__code__
    function.__wrapped__ = original

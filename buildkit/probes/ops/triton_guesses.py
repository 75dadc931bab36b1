"""Compiles on other cores the Triton kernels that B will probably ask for next, going by what A asked for.

Triton compiles one specialization at a time, when a launch needs it. A guess only saves time: its binary is
used if the launch's own run of the front end gives the same IR, and Triton's key for the two is the same.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import importlib
import json
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import ops_calls

# All that a compile is given besides the kernel. A key is the path to a value, which is pickled.
Specialization = dict[str, str]

_MOST_AT_ONCE = 8
_POLL_S = 0.002
# How many times its own longest compile a launch waits for a guess. A forked process may hang on a lock.
_PATIENCE = 4


class _IsCompiled(BaseException):
    """Ends a compile after its front end."""


@functools.cache
def note_compiles(log: str) -> None:
    """Has this process, which is A's, add each specialization that it compiles to the file `log`."""

    def noting(compile: Any, source: Any, **how: Any) -> Any:
        if asked := _specialization(source, how):
            with open(log, "a") as stream:
                print(json.dumps([_name(source), asked]), file=stream)
        return compile(source, **how)

    _wrap_compile(noting)


@functools.cache
def guess_from(log: str, folder: str) -> None:
    """Has this process, which is B's, compile ahead in `folder` what A's `log` suggests."""
    _wrap_compile(_Guesser(log, folder).compile)


def _wrap_compile(wrapper: Callable[..., Any]) -> None:
    # vLLM puts a placeholder where there is no Triton.
    with contextlib.suppress(ImportError, AttributeError):
        module: Any = importlib.import_module("triton.compiler")
        plain = module.compile

        def compile(*given: Any, **how: Any) -> Any:
            is_from_a_launch = len(given) == 1 and threading.current_thread() is threading.main_thread()
            return wrapper(plain, *given, **how) if is_from_a_launch else plain(*given, **how)

        module.compile = compile


class _Guesser:
    def __init__(self, log: str, folder: str) -> None:
        self._log, self._folder = log, folder
        # Those of A's specializations, by their lines in the log, whose like B has asked for.
        self._passed: set[int] = set()
        # Each guess's cache, by its kernel and specialization.
        self._caches: dict[str, str] = {}
        self._longest_s = 0.0

    def compile(self, compile: Any, source: Any, **how: Any) -> Any:
        asked = _specialization(source, how)
        if asked:
            with contextlib.suppress(OSError):
                self._start(compile, source, self._coming(_name(source), asked))
        cache = self._caches.get(_key(source, asked))

        def stop_if_guessed(ir: str) -> None:
            if cache and self._ir_in(cache) == ir:
                raise _IsCompiled

        start = time.monotonic()
        try:
            with _after_front_end(source, stop_if_guessed) if cache else contextlib.nullcontext():
                return compile(source, **how)
        except _IsCompiled:
            with ops_calls.variables(TRITON_CACHE_DIR=str(cache), TRITON_ALWAYS_COMPILE="0"):
                return compile(source, **how)
        finally:
            self._longest_s = max(self._longest_s, 0 if cache else time.monotonic() - start)

    def _coming(self, kernel: str, asked: Specialization) -> list[Specialization]:
        """Guesses B's next specializations: A's other ones, changed as `asked` differs from the nearest of A's."""
        with open(self._log) as stream:
            logged = enumerate(map(json.loads, stream))
            left = {
                line: each for line, (name, each) in logged if name == kernel and line not in self._passed
            }
        if not left:
            return []
        like = max(left, key=lambda line: len(left[line].items() & asked.items()))
        self._passed.add(like)
        changed = dict(asked.items() - left.pop(like).items())
        return [each | changed for each in left.values() if each | changed != asked]

    def _start(self, compile: Any, source: Any, coming: list[Specialization]) -> None:
        running = sum(not os.path.exists(f"{cache}/ended") for cache in self._caches.values())
        room = min(len(os.sched_getaffinity(0)) - 1, _MOST_AT_ONCE) - running
        new = {key: each for each in coming if (key := _key(source, each)) not in self._caches}
        caches = {key: tempfile.mkdtemp(dir=self._folder) for key in list(new)[:room]}
        if caches:
            # One fork here, as that of so large a process takes a while.
            _fork(_compile_all, compile, source, {cache: new[key] for key, cache in caches.items()})
            self._caches |= caches

    def _ir_in(self, cache: str) -> str:
        """What a guess has compiled, once it has ended. Empty if it has failed."""
        deadline = time.monotonic() + _PATIENCE * self._longest_s
        while not os.path.exists(f"{cache}/ended"):
            if time.monotonic() > deadline:
                return ""
            time.sleep(_POLL_S)
        with contextlib.suppress(FileNotFoundError), open(f"{cache}/ir") as stream:
            return stream.read()
        return ""


def _compile_all(compile: Any, source: Any, guesses: dict[str, Specialization]) -> None:
    sys.settrace(None)
    for output in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    caches = {_fork(_compile_one, compile, source, cache, guess): cache for cache, guess in guesses.items()}
    while caches:
        os.mkdir(f"{caches.pop(os.wait()[0])}/ended")


def _compile_one(compile: Any, like: Any, cache: str, guess: Specialization) -> None:
    given: dict[str, Any] = {}
    for path, pickled in guess.items():
        *outer, last = ast.literal_eval(path)
        scope = functools.reduce(lambda scope, key: scope.setdefault(key, {}), outer, given)
        scope[last] = pickle.loads(bytes.fromhex(pickled))
    source, irs = copy.copy(like), list[str]()
    vars(source).update(given.pop("source"))
    with _after_front_end(source, irs.append), ops_calls.variables(TRITON_CACHE_DIR=cache):
        compile(source, **given)
    with open(f"{cache}/ir", "w") as stream:
        stream.write(irs[0])


def _fork(work: Callable[..., None], *arguments: Any) -> int:
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
    finally:
        os._exit(0)


def _specialization(source: Any, how: dict[str, Any]) -> Specialization:
    """What a compile is given. Empty if that cannot be pickled, as when a constant is a function."""

    def leaves(path: tuple[Any, ...], value: Any) -> Iterator[tuple[str, str]]:
        if type(value) is dict and value:
            for key, each in value.items():
                yield from leaves((*path, key), each)
        else:
            yield repr(path), pickle.dumps(value).hex()

    with contextlib.suppress(Exception):
        fields = dict(vars(source))
        del fields["fn"]
        return dict(leaves((), {"source": fields, **how}))
    return {}


def _name(source: Any) -> str:
    return str(getattr(source, "name", ""))


def _key(source: Any, specialization: Specialization) -> str:
    return json.dumps([_name(source), specialization], sort_keys=True)


@contextlib.contextmanager
def _after_front_end(source: Any, take: Callable[[str], None]) -> Iterator[None]:
    """Shows the IR that the front end makes of this source, before the rest of the compiler sees it."""
    make_ir = source.make_ir

    def showing(*args: Any, **kwargs: Any) -> Any:
        module = make_ir(*args, **kwargs)
        take(str(module))
        return module

    source.make_ir = showing
    try:
        yield
    finally:
        del source.make_ir

"""Sees which of the package's Python functions and lines an import or a call runs, and which Triton kernels."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import table_usage
import triton_code

# One that Python reserves for no debugger or profiler.
_MONITORING_TOOL = 4
# Each is a key of `Observer.take`, a file, and a line in it.
Seen = set[tuple[str, str, int]]


class Observer:
    """Notes what runs of the package below `root`, and saves the binaries of its kernels in `folder`."""

    def __init__(self, root: str, folder: str) -> None:
        self._root, self._folder = root, folder
        self._seen: Seen = set()
        # What a call has run only the first time, as its result is kept for all later ones.
        self._once: Seen = set()
        # Each Triton kernel that the last run launched, with what it was compiled to.
        self._launched: dict[int, tuple[Any, Any]] = {}
        self.has_compiled = False
        self._tables = table_usage.Tables(root)
        # The files, by their paths in the wheel, in which the lines outside functions are noted too.
        self.edited: Collection[str] = ()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the Python functions and lines that run in the block, and what is read of edited tables."""
        # From Python 3.12 on, tracing slows every line, also those of Triton's compiler.
        code = self._traced() if sys.version_info < (3, 12) else self._monitored()
        with self._tables.watching(self.edited), code:
            yield

    def call(self, run: Callable[[], object]) -> None:
        """Notes what a call runs, and all that it may have from a cache, such as `functools.cache`."""
        first, last = self._observed(run), self._observed(run)
        self._once |= first - last
        self._seen = last | self._once
        # Of the last run alone, as an autotuner launches kernels in the first whose results nobody sees.
        for kernel, compiled in self._launched.values():
            lines = triton_code.lines_in(compiled)
            self._seen |= {("lines", *each) for each in lines}
            for code in () if lines else triton_code.with_helpers(kernel):
                self._note(code)

    def take(self) -> dict[str, Any]:
        """What was noted since the last time. Paths are the wheel's."""
        found: dict[str, list[Any]] = {"places": [], "lines": [], "outer_lines": []}
        for kind, file, line in self._seen:
            if file.startswith(self._root):
                found[kind].append((file.removeprefix(self._root), line))
        self._seen = set()
        binaries = [self._saved(compiled) for _, compiled in self._launched.values()]
        return {**found, "binaries": binaries, "table_keys": self._tables.read()}

    def _observed(self, run: Callable[[], object]) -> Seen:
        self._seen, self._launched = set(), {}
        with self.watching():
            run()
        return self._seen

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[None]:
        watch, tool = sys.monitoring, _MONITORING_TOOL  # type: ignore[attr-defined]
        followed: list[types.CodeType] = []

        def on_start(code: types.CodeType, _: int) -> object:
            wanted = watch.events.LINE if self._note(code) else watch.events.PY_RETURN * _is_launch(code)
            if wanted:
                watch.set_local_events(tool, code, wanted)
                followed.append(code)
            return watch.DISABLE

        def on_line(code: types.CodeType, line: int) -> object:
            self._note_line(code, line)
            return watch.DISABLE

        def on_return(_: types.CodeType, __: int, result: object) -> None:
            self._note_launch(sys._getframe(1), result)

        if not watch.get_tool(tool):
            watch.use_tool_id(tool, "buildkit")
        # A generator may have started before the block.
        for event in (watch.events.PY_START, watch.events.PY_RESUME):
            watch.register_callback(tool, event, on_start)
        watch.register_callback(tool, watch.events.LINE, on_line)
        watch.register_callback(tool, watch.events.PY_RETURN, on_return)
        watch.restart_events()
        watch.set_events(tool, watch.events.PY_START | watch.events.PY_RESUME)
        try:
            yield
        finally:
            watch.set_events(tool, 0)
            for code in followed:
                watch.set_local_events(tool, code, 0)

    @contextlib.contextmanager
    def _traced(self) -> Iterator[None]:
        def on_call(frame: types.FrameType, *_: Any) -> Any:
            return on_line if self._note(frame.f_code) else on_return if _is_launch(frame.f_code) else None

        def on_line(frame: types.FrameType, event: str, _: Any) -> Any:
            if event == "line":
                self._note_line(frame.f_code, frame.f_lineno)
            return on_line

        def on_return(frame: types.FrameType, event: str, result: Any) -> Any:
            if event == "return":
                self._note_launch(frame, result)
            return on_return

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)

    def _note_launch(self, frame: types.FrameType, result: Any) -> None:
        """Notes the compiled kernel that Triton's `run` has returned. Its interpreter returns none."""
        if hasattr(result, "asm"):
            self._launched.setdefault(id(result), (frame.f_locals.get("self"), result))
            self.has_compiled = True

    def _note(self, code: types.CodeType) -> bool:
        """Notes a function of the package. Returns whether the lines of this code are wanted."""
        if not code.co_filename.startswith(self._root):
            return False
        if not code.co_flags & inspect.CO_OPTIMIZED:  # The body of a module or a class.
            return code.co_filename.removeprefix(self._root) in self.edited
        # A lambda or a comprehension in a decorator lies in a function's lines, and runs without it.
        if code.co_name.startswith("<"):
            return False
        self._seen.add(("places", code.co_filename, code.co_firstlineno))
        # torch.compile runs a rewritten function in its name, whose lines mean nothing.
        return code not in getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())

    def _note_line(self, code: types.CodeType, line: int) -> None:
        kind = "lines" if code.co_flags & inspect.CO_OPTIMIZED else "outer_lines"
        self._seen.add((kind, code.co_filename, line))

    def _saved(self, kernel: Any) -> tuple[str, str, int]:
        path, arch = os.path.join(self._folder, f"{kernel.hash}.kernel"), kernel.metadata.target.arch
        with open(path, "wb") as stream:
            stream.write(kernel.kernel)
        return path, arch if isinstance(arch, str) else f"sm_{arch}", kernel.metadata.shared


def _is_launch(code: types.CodeType) -> bool:
    return code.co_name == "run" and "/triton/runtime/" in code.co_filename

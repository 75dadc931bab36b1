"""Sees which of the package's Python functions and lines an import or a call runs, and which Triton kernels."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import triton_code

# One that Python reserves for no debugger or profiler.
_MONITORING_TOOL = 4
# Each is "lines" with a file and a line in it, or "places" with a function's file and first line.
Seen = set[tuple[str, str, int]]


class Observer:
    def __init__(self, root: str, folder: str) -> None:
        """The package lies below `root`. Kernels' binaries are saved in `folder`."""
        self._root, self._folder = root, folder
        self._seen: Seen = set()
        # What any call has run; and what only a first call has, as its result is kept for all later ones.
        self._ever: Seen = set()
        self._once: Seen = set()
        self._launched: dict[int, Any] = {}
        self.has_compiled = False

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Notes the Python functions that run in the block, besides those that an earlier one has run."""
        if sys.version_info < (3, 12):
            sys.settrace(lambda frame, *_: self._note(frame.f_code))
            stop = functools.partial(sys.settrace, None)
        else:  # There, tracing slows every line.
            watch, tool = sys.monitoring, _MONITORING_TOOL
            if not watch.get_tool(tool):
                watch.use_tool_id(tool, "buildkit")
            watch.register_callback(
                tool, watch.events.PY_START, lambda code, _: self._note(code) or watch.DISABLE
            )
            watch.set_events(tool, watch.events.PY_START)
            stop = functools.partial(watch.set_events, tool, 0)
        try:
            yield
        finally:
            stop()

    def call(self, run: Callable[[], object]) -> None:
        """Notes what a call runs, and all that it may have from a cache, such as `functools.cache`."""
        first = self._observed(run)
        if not first <= self._ever:
            self._ever |= first
            self._once |= first - self._observed(run)
        self._seen = first | self._once

    def take(self) -> dict[str, Any]:
        """What was noted since the last time. Paths are the wheel's."""
        found: dict[str, list[Any]] = {"places": [], "lines": []}
        for kind, file, line in self._seen:
            if file.startswith(self._root):
                found[kind].append((file.removeprefix(self._root), line))
        self._seen = set()
        return found | {"binaries": list(map(self._saved, self._launched.values()))}

    def _observed(self, run: Callable[[], object]) -> Seen:
        self._seen, self._launched = set(), {}
        sys.settrace(self._on_call)
        try:
            run()
        finally:
            sys.settrace(None)
        return self._seen

    def _on_call(self, frame: types.FrameType, *_: Any) -> Any:
        """Returns the function that traces this frame, if any."""
        code = frame.f_code
        if code.co_filename.startswith(self._root):
            self._note(code)
            # torch.compile runs a rewritten function in its name, whose lines mean nothing.
            rewritten = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
            return self._on_line if code.co_flags & inspect.CO_OPTIMIZED and code not in rewritten else None
        return self._on_launch if code.co_name == "run" and "/triton/runtime/" in code.co_filename else None

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self._seen.add(("lines", frame.f_code.co_filename, frame.f_lineno))
        return self._on_line

    def _on_launch(self, frame: types.FrameType, event: str, result: Any) -> Any:
        """Triton's `run` returns the compiled kernel, unless its interpreter has run that as Python."""
        if event == "return" and hasattr(result, "asm"):
            lines = triton_code.lines_in(result)
            self._seen |= {("lines", *each) for each in lines}
            for code in () if lines else triton_code.with_helpers(frame.f_locals.get("self")):
                self._note(code)
            self._launched[id(result)], self.has_compiled = result, True
        return self._on_launch

    def _note(self, code: types.CodeType) -> None:
        if code.co_filename.startswith(self._root) and code.co_name != "<module>":
            self._seen.add(("places", code.co_filename, code.co_firstlineno))

    def _saved(self, kernel: Any) -> tuple[str, str, int]:
        path, arch = os.path.join(self._folder, f"{kernel.hash}.kernel"), kernel.metadata.target.arch
        with open(path, "wb") as stream:
            stream.write(kernel.kernel)
        return path, arch if isinstance(arch, str) else f"sm_{arch}", kernel.metadata.shared

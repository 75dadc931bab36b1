"""Samples where the device's time goes, inside the user's program.

Profiling all of a service would slow it, so this looks through short windows. Each stands for itself and for
the pause before it. Only the main thread opens one, as torch's profiler belongs to the thread that starts it.
"""

from __future__ import annotations

import atexit
import bisect
import contextlib
import inspect
import json
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

# What the program was doing at a launch, if it was not in a recorded call.
ELSEWHERE, GRAPH, RECORDING = "", "a graph", "recording"
_WINDOW_S = 0.1
# A pause is this many times what the last window cost, once all have cost more than is free.
_PAUSE_PER_COST, _FREE_S = 40, 1.0
# It is also a tenth of the time so far, up to this.
_USUAL_PAUSE_S = 1.0


class Span(NamedTuple):
    start: int
    end: int
    label: str


class _HostWindow:
    """A window on this thread's own time, for a program with no card. A call counts as its own kernel."""

    clock = staticmethod(time.thread_time_ns)

    def __init__(self) -> None:
        self._start = self.clock()

    def close(self, spans: list[Span]) -> Counter[tuple[str, str]]:
        edges = [*_edges(spans, self._start), (self.clock(), ELSEWHERE)]
        found = Counter[tuple[str, str]]()
        for number, (start, label) in enumerate(edges[:-1]):
            found[label, ""] += edges[number + 1][0] - start
        return found


class _CardWindow:
    """Profiles only the card. With the host's ops too, one that outlasts a window would corrupt the next."""

    clock = staticmethod(time.time_ns)

    def __init__(self, card: str) -> None:
        self._card = getattr(torch, card)
        self._profile = profiler.profile(use_device=card, use_kineto=True, use_cpu=False).__enter__()

    def close(self, spans: list[Span]) -> Counter[tuple[str, str]]:
        # Not all streams, as the profiler would have it: another may wait for a rank that waits for this one.
        self._card.current_stream().synchronize()
        self._profile.use_device = None
        self._profile.__exit__(None, None, None)
        return by_launcher(self._profile.kineto_results.events(), spans)


def by_launcher(events: list[Any], spans: list[Span]) -> Counter[tuple[str, str]]:
    """Each kernel's nanoseconds, by the label of the span in which the host launched it."""
    launches, kernels = {}, []
    for event in events:
        if event.device_type().name != "CPU":
            kernels.append(event)
        elif "Launch" in event.name():
            launches[event.correlation_id()] = event.start_ns() + event.duration_ns() // 2
    edges, found = _edges(spans, 0), Counter[tuple[str, str]]()
    starts = [start for start, _ in edges]
    for kernel in kernels:
        if not kernel.name().startswith(("Memcpy", "Memset")):
            edge = bisect.bisect_right(starts, launches.get(kernel.correlation_id(), 0)) - 1
            found[edges[edge][1], kernel.name()] += kernel.duration_ns()
    return found


def _edges(spans: list[Span], start: int) -> list[tuple[int, str]]:
    """Each moment at which another label begins. Of nested spans, the innermost counts."""
    edges, outer = [(start, ELSEWHERE)], [Span(start, 1 << 63, ELSEWHERE)]
    for span in [*sorted(spans, key=lambda each: (each.start, -each.end)), Span(1 << 62, 0, ELSEWHERE)]:
        while outer[-1].end <= span.start:
            edges.append((outer.pop().end, outer[-1].label))
        edges.append((span.start, span.label))
        outer.append(span)
    return edges[:-1]


def _card_in_use() -> str | None:
    for name in ("cuda", torch._C._get_privateuse1_backend_name(), "xpu"):
        if getattr(getattr(torch, name, None), "is_initialized", bool)():
            return str(name)
    return None


class Times:
    """Opens and closes the windows between the program's calls, and writes what each has seen to a file."""

    def __init__(self, folder: str, *, is_wanted: bool) -> None:
        self._folder, self._is_wanted = folder, is_wanted
        self._is_switching = self.is_capturing = False
        self._start()
        if is_wanted:
            os.register_at_fork(after_in_child=self._start)
            atexit.register(self.close)
            self._yield_to_the_program_s_profiler()

    def _start(self) -> None:
        self._path = f"{self._folder}/times/{os.urandom(6).hex()}"
        self._window: _HostWindow | _CardWindow | None = None
        self._spans: list[Span] = []
        self._main, self._depth = threading.main_thread().ident, 0
        # The calls since the last window's end, and how many of them came before this one's start.
        self._calls = self._unseen = 0
        self._began, self._cost, self._is_warm = time.monotonic(), 0.0, False
        # When the window or the pause is over.
        self._until = 0.0 if self._is_wanted else math.inf

    def run(self, label: str, function: Any, args: Any, kwargs: Any) -> Any:
        """Makes one of the program's calls."""
        if time.monotonic() > self._until and self._may_switch():
            self.close()
            if time.monotonic() >= self._until:
                self._open()
        self._calls += 1
        if not self._window:
            return function(*args, **kwargs)
        with self.span(label):
            return function(*args, **kwargs)

    def watch_next(self) -> None:
        """Ends a pause, for a new kind of call. In a graph, only the name tells whose a kernel is."""
        if self._is_wanted and not self._window:
            self._until = 0

    @contextlib.contextmanager
    def span(self, label: str) -> Iterator[None]:
        window = self._window
        if not window or threading.get_ident() != self._main:
            yield
            return
        self._depth += 1
        began, start = time.monotonic(), window.clock()
        try:
            yield
        finally:
            self._spans.append(Span(start, window.clock(), label))
            self._depth -= 1
            if label == RECORDING:
                self._until += time.monotonic() - began

    def end_warm_up(self) -> None:
        """Notes that real data has come. What came before it has no weight."""
        if self._is_wanted and not self._is_warm:
            self._is_warm, self._cost, self._until = True, 0, 0
            self._began = time.monotonic()
            if not self._window:
                self._calls = 0
                self.note(is_warm=True)

    def close(self) -> None:
        window = self._window
        if not (window and self._may_switch()):
            return
        self._window, began = None, time.monotonic()
        with self._switching():
            found = window.close(self._spans)
            rows = [[*key, nanoseconds / 1e9] for key, nanoseconds in found.items() if key[0] != RECORDING]
            weight = self._calls / max(self._calls - self._unseen, 1)
            self.note(on_card=isinstance(window, _CardWindow), weight=weight, rows=rows)
            self.note(is_warm=self._is_warm)
            now, self._calls = time.monotonic(), 0
            self._cost += now - began
            for_cost = (now - began) * _PAUSE_PER_COST * (self._cost > _FREE_S)
            age = now - self._began
            self._until = now + max(for_cost, min(age / 10, _USUAL_PAUSE_S) * (age > _FREE_S))

    def note(self, **facts: Any) -> None:
        with contextlib.suppress(OSError), open(self._path, "a") as stream:
            stream.write(json.dumps(facts) + "\n")

    def note_definition(self, name: str, function: Any) -> None:
        if code := getattr(inspect.unwrap(function), "__code__", None):
            self.note(defined=[name, code.co_filename, code.co_firstlineno])

    def _open(self) -> None:
        with self._switching():
            card = _card_in_use()
            self._window = _CardWindow(card) if card else _HostWindow()
            self._spans, self._unseen, self._until = [], self._calls, time.monotonic() + _WINDOW_S

    def _may_switch(self) -> bool:
        if self._depth or self.is_capturing or threading.get_ident() != self._main:
            return False
        card = getattr(torch, _card_in_use() or "cpu")
        # A backward pass puts the thread's state back when it ends, and the profiler's with it.
        is_backward = torch._C._current_graph_task_id() >= 0
        return not (is_backward or getattr(card, "is_current_stream_capturing", bool)())

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        self._is_switching = True
        try:
            yield
        except Exception as error:  # The program must run as it would have.
            self._give_up(f"the profiler failed: {error}")
        finally:
            self._is_switching = False

    def _give_up(self, reason: str) -> None:
        self._is_wanted, self._until, self._window = False, math.inf, None
        self.note(stopped=reason.partition("\n")[0])

    def _yield_to_the_program_s_profiler(self) -> None:
        """A process has room for one profiler."""
        prepare = profiler._prepare_profiler

        def prepare_theirs(*args: Any, **kwargs: Any) -> Any:
            if self._is_wanted and not self._is_switching:
                self.close()
                self._give_up("the program started a profiler of its own")
            return prepare(*args, **kwargs)

        profiler._prepare_profiler = prepare_theirs

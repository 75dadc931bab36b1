"""Gives the calls in a device graph their data, and the weight of the graph's replays.

A call is seen only while its graph is captured, when there is no data, and later kernels of the graph
reuse its memory. So the graph also gets a copy of the call's tensors, which can be read after a replay.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import ops_calls
import recorded_data
import recorded_times
import torch

# A larger tensor is a weight or a cache. It outlives the replay, and is read where it is.
_MOST_COPIED_BYTES = 64 << 20


class Graph:
    def __init__(self, buffers: list[Any]) -> None:
        self.counts: Counter[Any] = Counter()
        self.calls: dict[Any, recorded_data.Call] = {}
        self.unused = list(buffers)


class Graphs:
    def __init__(
        self, on_replay: Callable[[Any, int, recorded_data.Call], None], times: recorded_times.Times
    ) -> None:
        """After each replay, `on_replay` is given each place in that graph, with its count and its call."""
        self._on_replay, self._times = on_replay, times
        self.capturing: Graph | None = None
        # All graphs share these for their copies, as each is read before the next one runs.
        self._buffers: list[Any] = []
        for name in ("cuda", torch._C._get_privateuse1_backend_name()):
            if kind := getattr(getattr(torch, name, None), f"{name.upper()}Graph", None):
                self._follow(kind)

    def is_first(self, place: Any) -> bool:
        """Counts a call in the graph that is being captured, and returns whether it is its place's first."""
        if not self.capturing:
            return True
        self.capturing.counts[place] += 1
        return self.capturing.counts[place] == 1

    def hold(self, place: Any, call: recorded_data.Call) -> None:
        if graph := self.capturing:
            graph.calls[place] = call._replace(spans=[self._copied(graph, span) for span in call.spans])

    def _copied(self, graph: Graph, span: ops_calls.Span) -> ops_calls.Span:
        start, device = span.start % ops_calls.ALIGNMENT, span.storage.device
        end = start + span.end - span.start
        if device.type == "cpu" or end > _MOST_COPIED_BYTES:
            return span
        fitting = [each for each in graph.unused if len(each) >= end and each.device == device]
        if not fitting:
            # Rounded up, so that graphs of growing sizes do not each need their own.
            fitting = [torch.empty(1 << end.bit_length(), dtype=torch.uint8, device=device)]
            self._buffers += fitting
        buffer = min(fitting, key=len)
        graph.unused = [each for each in graph.unused if each is not buffer]
        copy = ops_calls.Span(buffer.untyped_storage(), start, end)
        ops_calls.bytes_in(copy).copy_(ops_calls.bytes_in(span))
        return copy

    def _follow(self, kind: Any) -> None:
        begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            self._times.close()
            self._times.is_capturing = True
            self.capturing = graph.buildkit_calls = Graph(self._buffers)
            begin(graph, *args, **kwargs)

        @functools.wraps(end)
        def capture_end(graph: Any) -> None:
            self.capturing, self._times.is_capturing = None, False
            end(graph)

        @functools.wraps(replay)
        def replay_and_note(graph: Any) -> None:
            self._times.run(recorded_times.GRAPH, replay, (graph,), {})
            known = getattr(graph, "buildkit_calls", None)
            if known and not self.capturing:
                for place, call in known.calls.items():
                    self._on_replay(place, known.counts[place], call)

        kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay_and_note

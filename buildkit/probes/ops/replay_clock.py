"""Times builds of one call against each other: on the same buffers, in turns, in random order."""

from __future__ import annotations

import functools
import random
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import replay_judge
import replay_memory as memory
import torch

BATCH_S = 0.0005
BLOCK_S = 0.01  # For each build.
MOST_CALLS, MOST_ROUNDS = 250, 15
# One graph's times vary less than those of two graphs, so blocks count for more than rounds.
_MOST_ROUNDS_OF_A_GRAPH = 9
# Keeps the card busy while the host queues a batch that is no graph.
_HEAD_START_CYCLES = 1_000_000
_MOST_IDLE_BYTES = 256 << 20
_CPU_CACHE_BYTES = 64 << 20

Call = Callable[[], object]


@functools.cache
def _sweeper(device: Any) -> Any:
    """A tensor that is larger than the device's last cache."""
    properties = getattr(getattr(torch, device.type), "get_device_properties", lambda _: None)(device)
    # AMD's last cache, of up to 256 MB, lies behind the one that torch reports.
    least = _CPU_CACHE_BYTES if device.type == "cpu" else 512 << 20 if torch.version.hip else 128 << 20
    return torch.zeros(max(least, 3 * getattr(properties, "L2_cache_size", 0)) // 4, device=device)


@functools.cache
def _side_stream(module: Any) -> Any:
    return module.Stream()


def _calls_in_a_batch(seconds: float) -> int:
    return max(1, min(MOST_CALLS, round(BATCH_S / max(seconds, 1e-7))))


class Clock:
    def __init__(self, placed: memory.Placed, *, cold: bool) -> None:
        self._placed, self._is_cold, self._module = placed, cold, getattr(torch, placed.device.type)
        self._is_host = placed.device.type == "cpu"
        self.calls, self.rounds, self.has_graphs = 1, 1, False

    def warm_up(self, call: Call) -> float:
        """Runs a call a few times, and returns its seconds."""
        return statistics.median(self._read(self._start(call, call)) for _ in range(3))

    def plan(self, call: Call, seconds: float, given: list[Any] | None, *, may_capture: bool) -> list[Any]:
        """The calls in a batch, the rounds in a block, and whether batches are graphs."""
        may_capture = may_capture and hasattr(self._module, "CUDAGraph") and (not given or given[2])
        self.has_graphs = may_capture and self._can_capture(call)
        if self.has_graphs and not given:
            # A short call alone is mostly its launch. Too few in a batch would make a change look smaller.
            count = _calls_in_a_batch(seconds)
            seconds = self._read(self._start(self._batch(call, count), call)) / count
        if not self._is_cold:
            self.calls = _calls_in_a_batch(seconds)
        most = _MOST_ROUNDS_OF_A_GRAPH if self.has_graphs else MOST_ROUNDS
        self.rounds = max(1, min(most, round(BLOCK_S / max(seconds * self.calls, BATCH_S))))
        if given:
            if self.has_graphs != given[2]:
                raise RuntimeError("only one of the builds can be captured in a graph")
            self.calls, self.rounds = given[:2]
            self._read(self._start(self._batch(call, self.calls), call))
        else:
            self.block({"": call})
        return [self.calls, self.rounds, self.has_graphs]

    def block(self, calls: dict[str, Call]) -> dict[str, list[float]]:
        """Times a block of rounds. Its graphs are its own: each is a little faster or slower than the next."""
        order = random.sample(list(calls), len(calls))
        batches = {side: self._batch(calls[side], self.calls) for side in order}
        started: dict[str, list[Any]] = {side: [] for side in calls}
        for _ in range(self.rounds):
            for side in random.sample(order, len(order)):
                started[side].append(self._start(batches[side], calls[side]))
        seconds = {side: [self._read(each) / self.calls for each in started[side]] for side in calls}
        if self.has_graphs:  # Only this frees a graph's pool, and a service may leave little of the card.
            batches.clear()
            if self._module.memory_reserved() - self._module.memory_allocated() > _MOST_IDLE_BYTES:
                self._module.empty_cache()
        return seconds

    def _start(self, batch: Call, call: Call) -> Any:
        """Starts a timed batch from the recorded bytes, as an op that works in place would drift."""
        self._placed.reset()
        if self._is_cold:
            _sweeper(self._placed.device).add_(1)
        else:
            (batch if self.has_graphs else call)()
        if self._is_host:
            start = time.perf_counter()
            batch()
            return time.perf_counter() - start
        if not self.has_graphs:
            getattr(self._module, "_sleep", int)(_HEAD_START_CYCLES)
        before, after = (self._module.Event(enable_timing=True) for _ in range(2))
        before.record()
        batch()
        after.record()
        return before, after

    def _read(self, started: Any) -> float:
        if self._is_host:
            return float(started)
        started[1].synchronize()
        return float(started[0].elapsed_time(started[1]) / 1000)

    def _batch(self, call: Call, count: int) -> Call:
        def repeat() -> None:
            for _ in range(count):
                call()

        if not self.has_graphs:
            return repeat
        graph = self._module.CUDAGraph()
        self._module.synchronize()
        with self._module.stream(_side_stream(self._module)):
            graph.capture_begin()
            try:
                repeat()
            finally:
                graph.capture_end()
        return functools.partial(graph.replay)

    def _can_capture(self, call: Call) -> bool:
        """Whether a graph holds the call. A kernel on another stream than torch's runs at once instead."""
        self._placed.reset()
        self.has_graphs = True
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            self._batch(call, 1)
        self._module.synchronize()
        has_run = not all(map(replay_judge.are_equal, self._placed.buffers, self._placed.start))
        return not has_run and not any("empty" in str(each.message) for each in said)

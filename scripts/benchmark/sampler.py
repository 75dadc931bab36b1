"""Watches the processes that the benchmark has started."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import psutil

PERIOD_S = 0.25


class Compiler(NamedTuple):
    pid: int
    # The process that started it, and whether it works for the device.
    side: tuple
    is_back_end: bool


class Sampler:
    """In a block: the peak of their summed memory, and the time that each compiler ran."""

    def __enter__(self):
        self.peak_bytes, self._compiling_seconds, self._seconds = 0, 0.0, Counter()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def critical_path(self, total_seconds):
        """The time with cores for all: that in which no compiler ran, plus a front end and its longest back end."""
        front, back = Counter(), defaultdict(float)
        for compiler, seconds in self._seconds.items():
            if compiler.is_back_end:
                back[compiler.side] = max(back[compiler.side], seconds)
            else:
                front[compiler.side] += seconds
        longest = max((seconds + back[side] for side, seconds in front.items()), default=0)
        return total_seconds - self._compiling_seconds + longest

    def _watch(self):
        last = time.monotonic()
        while not self._done.wait(PERIOD_S):
            total, running = 0, []
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += child.memory_info().rss
                    words = child.cmdline()
                    if "-cc1" in words or child.name() == "cc1plus":
                        side = child.ppid(), "-fcuda-is-device" in words
                        running.append(
                            Compiler(child.pid, side, words[-2:-1] == ["ir"] and "-emit-obj" in words)
                        )
            now = time.monotonic()
            self.peak_bytes = max(self.peak_bytes, total)
            self._compiling_seconds += bool(running) * (now - last)
            self._seconds.update(dict.fromkeys(running, now - last))
            last = now

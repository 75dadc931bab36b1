"""Watches the processes that the benchmark has started."""

import contextlib
import threading
import time

import psutil

PERIOD_S = 0.25
TOOLS = {"cc1plus", "as", "ld", "lld", "ld.lld"}


class Sampler:
    """In a block: the peak of their summed memory, and two times.

    `generating_seconds` adds up each process that generated device code. `compiling_seconds` is the
    time in which at least one compiler, assembler or linker ran.
    """

    def __enter__(self):
        self.peak_bytes, self.generating_seconds, self.compiling_seconds = 0, 0.0, 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _watch(self):
        last = time.monotonic()
        while not self._done.wait(PERIOD_S):
            total, generating, compiling = 0, 0, False
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += child.memory_info().rss
                    words = child.cmdline()
                    generating += "-fcuda-is-device" in words and words[-2] == "ir" and "-emit-obj" in words
                    compiling |= "-cc1" in words or child.name() in TOOLS
            now = time.monotonic()
            self.peak_bytes = max(self.peak_bytes, total)
            self.compiling_seconds += compiling * (now - last)
            self.generating_seconds, last = self.generating_seconds + generating * (now - last), now

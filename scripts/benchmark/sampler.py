"""Watches the processes that the benchmark has started."""

import contextlib
import threading
import time

import psutil

PERIOD_S = 0.25


class Sampler:
    """In a block: the peak of their summed memory, and the seconds in which they generated device code."""

    def __enter__(self):
        self.peak_bytes, self.generating_seconds = 0, 0.0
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
            total, generating = 0, 0
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += child.memory_info().rss
                    words = child.cmdline()
                    generating += "-fcuda-is-device" in words and words[-2] == "ir" and "-emit-obj" in words
            now = time.monotonic()
            self.peak_bytes = max(self.peak_bytes, total)
            self.generating_seconds, last = self.generating_seconds + generating * (now - last), now

"""Shows what is running and how long it should take: bars on a terminal, plain lines elsewhere."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from buildkit.base.events import Activity
from buildkit.base.units import duration

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

# Anything quicker is over before a line about it could be read.
_ANNOUNCE_AFTER_S = 2.0


class Progress:
    def __init__(self) -> None:
        self._tasks: list[Activity] = []
        self._announced: set[Activity] = set()
        self._live: Live | None = None
        self._mutex = threading.RLock()

    def show(self, tasks: list[Activity]) -> None:
        with self._mutex:
            self._tasks = tasks
            if not tasks:
                self._announced.clear()
                self._stop()
            elif sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
                self._start()
            else:
                self._announce()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Takes the bars off the screen while a line is printed."""
        with self._mutex:
            was_live = self._live is not None
            self._stop()
            yield
            if was_live:
                self._start()

    def _announce(self) -> None:
        for task in self._tasks:
            slow = max(task.expected or 0, time.time() - task.started) >= _ANNOUNCE_AFTER_S
            if slow and task not in self._announced:
                self._announced.add(task)
                expected = f"  (about {duration(task.expected)})" if task.expected else ""
                print(f"running   {task.name}{expected}", file=sys.stderr, flush=True)

    def _start(self) -> None:
        if self._live is None:
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True)
            self._live = Live(
                console=console, get_renderable=self._bars, transient=True, redirect_stdout=False
            )
            self._live.start()

    def _stop(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _bars(self) -> "Table":
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        for task in self._tasks:
            elapsed = time.time() - task.started
            total = max(task.expected, elapsed * 1.05) if task.expected else None
            expected = f" of about {duration(task.expected)}" if task.expected else ""
            bar = ProgressBar(total, elapsed, width=24)
            table.add_row(Text(task.name), bar, duration(elapsed) + expected)
        return table

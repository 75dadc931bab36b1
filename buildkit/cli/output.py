"""Reports on standard output; events, progress and errors on standard error."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from buildkit.base.errors import BuildkitError
from buildkit.base.events import Activity, Event, Events
from buildkit.base.secrets import redact
from buildkit.base.units import duration

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

# Anything quicker is over before a line about it could be read.
_ANNOUNCE_AFTER_S = 2.0
GATE_COLOURS = {"pass": "green", "fail": "red", "unproven": "yellow"}
_LABEL_WIDTH = 9
_COLOURS = {
    "error": "red",
    "failing": "red",
    "differs": "red",
    "warning": "yellow",
    "repaired": "yellow",
    "hint": "cyan",
    "ok": "green",
}


class _Progress:
    """Shows what is running and how long it should take: bars on a terminal, plain lines elsewhere."""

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

    def say(self, event: Event) -> None:
        """Prints an event, with the bars off the screen meanwhile."""
        with self._mutex:
            was_live = self._live is not None
            self._stop()
            say(event.label, event.text, err=True)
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


_progress = _Progress()


def echo(text: str, *, err: bool = False) -> None:
    # File names need not be valid UTF-8.
    printable = text.encode("utf-8", "replace").decode()
    click.echo(printable, err=err, color=False if os.environ.get("NO_COLOR") else None)


def say(label: str, text: str, colour: str | None = None, *, err: bool = False) -> None:
    """Prints a line with its label, if it has one, in a column before it."""
    styled = click.style(label.ljust(_LABEL_WIDTH), fg=colour or _COLOURS.get(label), bold=True)
    echo(f"{styled} {text}" if label else text, err=err)


def date(moment: float, *, seconds: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M" + ":%S" * seconds, time.localtime(moment))


def events(*, progress: bool = True) -> Events:
    """An `Events` that shows itself on standard error."""
    return Events(_progress.say, _progress.show) if progress else Events(_progress.say)


def events_of_install() -> Events:
    """Events for a command that ends with an install, which a Ctrl-C too late to stop it must not fail."""

    def ignore_interrupts() -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    return Events(_progress.say, _progress.show, ignore_interrupts)


def print_report(report: object, **more: object) -> None:
    """Prints the JSON of a command that succeeded. `report` is a struct or a dict."""
    _print_json({"ok": True, **fields(report), **more})


def print_result(result: object, *, as_json: bool, **more: object) -> None:
    """Prints the report or the error of one round of a command that goes on."""
    if isinstance(result, BuildkitError):
        show_error(result, as_json=as_json)
    elif as_json:
        print_report(result, **more)


def fields(report: object) -> dict[str, Any]:
    """A report's keys and values, with paths and structs as plain JSON."""
    return dict(_plain(report))


def _print_json(report: Mapping[str, object]) -> None:
    sys.stdout.write(json.dumps(report, default=_plain) + "\n")
    sys.stdout.flush()


def _plain(value: object) -> Any:
    import msgspec

    return msgspec.to_builtins(value, enc_hook=str)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, err: bool = False) -> None:
    """Prints cells, which may be styled, in columns. No line is wrapped or cut, so that each can be searched."""
    table = [[click.style(title, bold=True) for title in header], *rows]
    widths = [max(len(click.unstyle(row[column])) for row in table) for column in range(len(header))]
    for row in table:
        cells = (cell + " " * (widths[at] - len(click.unstyle(cell))) for at, cell in enumerate(row))
        echo("  ".join(cells).rstrip(), err=err)


def print_diff(text: str) -> None:
    for line in text.splitlines():
        echo(click.style(line, fg={"+": "green", "-": "red", "@": "cyan"}.get(line[:1])))


def show_error(error: BuildkitError, *, as_json: bool) -> None:
    _progress.show([])
    message, hint = redact(error.message), redact(error.hint)
    say("error", redact(error.brief) or message, err=True)
    if hint:
        say("hint", hint, err=True)
    if log := error.details.get("log"):
        say("log", str(log), err=True)
    if as_json:
        described = {"kind": error.kind, "message": message, "hint": hint}
        _print_json({**error.details, "ok": False, "error": described})

"""Reports on standard output; events and errors on standard error."""

import json
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import click

from buildkit.base.errors import BuildkitError
from buildkit.base.events import Event, Events
from buildkit.base.secrets import redact
from buildkit.cli.progress import Progress

GATE_COLOURS = {"pass": "green", "fail": "red", "unproven": "yellow"}
_LABEL_WIDTH = 9
_COLOURS = {
    "error": "red",
    "failing": "red",
    "differs": "red",
    "warning": "yellow",
    "repaired": "yellow",
    "hint": "cyan",
}

_progress = Progress()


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
    return Events(_show_event, _progress.show) if progress else Events(_show_event)


def events_of_install() -> Events:
    """Events for a command that ends with an install, which a Ctrl-C too late to stop it must not fail."""

    def ignore_interrupts() -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    return Events(_show_event, _progress.show, ignore_interrupts)


def _show_event(event: Event) -> None:
    with _progress.paused():
        say(event.label, event.text, err=True)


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

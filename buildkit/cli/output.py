"""Reports on standard output; events and errors on standard error."""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence

import click

from buildkit.base.errors import BuildkitError
from buildkit.base.events import Event, Events
from buildkit.base.secrets import redact
from buildkit.cli.progress import Progress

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


def labelled(label: str, text: str, colour: str | None = None) -> str:
    if not label:
        return text
    return f"{click.style(label.ljust(_LABEL_WIDTH), fg=colour or _COLOURS.get(label), bold=True)} {text}"


def events(*, progress: bool = True) -> Events:
    """An `Events` that shows itself on standard error."""
    return Events(_show_event, _progress.show) if progress else Events(_show_event)


def events_of_install() -> Events:
    """For a command that ends with its install. A Ctrl-C that comes too late to stop it must not fail it."""

    def ignore_interrupts() -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    return Events(_show_event, _progress.show, ignore_interrupts)


def _show_event(event: Event) -> None:
    with _progress.paused():
        echo(labelled(event.label, event.text), err=True)


def print_report(report: object, **more: object) -> None:
    """Of a command that succeeded. `report` is a struct."""
    print_json({"ok": True, **fields(report), **more})


def fields(report: object) -> dict[str, object]:
    import msgspec

    return dict(msgspec.to_builtins(report, enc_hook=str))


def print_json(report: Mapping[str, object]) -> None:
    """One object on one line. Paths and msgspec structs become plain JSON."""
    sys.stdout.write(json.dumps(report, default=_plain) + "\n")
    sys.stdout.flush()


def _plain(value: object) -> object:
    import msgspec

    return msgspec.to_builtins(value, enc_hook=str)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, err: bool = False) -> None:
    """Cells may be styled. Lines are never wrapped or cut, so that they can be searched and piped."""
    table = [[click.style(title, bold=True) for title in header], *rows]
    widths = [max(len(click.unstyle(row[column])) for row in table) for column in range(len(header))]
    for row in table:
        cells = (
            cell + " " * (width - len(click.unstyle(cell))) for cell, width in zip(row, widths, strict=True)
        )
        echo("  ".join(cells).rstrip(), err=err)


def print_diff(text: str) -> None:
    for line in text.splitlines():
        echo(click.style(line, fg={"+": "green", "-": "red", "@": "cyan"}.get(line[:1])))


def show_error(error: BuildkitError, *, as_json: bool) -> None:
    _progress.show([])
    message, hint = redact(error.message), redact(error.hint)
    echo(labelled("error", redact(error.brief) or message), err=True)
    if hint:
        echo(labelled("hint", hint), err=True)
    if log := error.details.get("log"):
        echo(labelled("log", str(log)), err=True)
    if as_json:
        print_json(
            {**error.details, "ok": False, "error": {"kind": error.kind, "message": message, "hint": hint}}
        )

"""`buildkit record`."""

import time

import click

from buildkit.base import units
from buildkit.base.errors import BuildkitError, some
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.model.replay import Recording
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune.record import RecordOptions, record


@click.command()
@click.argument("program", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--name", default="default", help="What to call it: default. One of that name is replaced.")
@click.option("--op", "ops", multiple=True, metavar="PATTERN", help="Only these ops, such as 'rms_*'.")
@click.option(
    "--limit",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=2,
    metavar="GB",
    help="The most data to keep: 2.",
)
@click.option("--list", "is_listing", is_flag=True, help="List the recordings.")
@click.option("--remove", metavar="NAME", help="Delete a recording.")
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    program: tuple[str, ...],
    name: str,
    ops: tuple[str, ...],
    limit: float,
    is_listing: bool,
    remove: str | None,
    as_json: bool,
) -> None:
    """Run a program, and keep calls of the extension's torch ops, with their data.

    `compare --calls`, `--against` and `sweep` replay them.

    \b
    Example:
      buildkit record --name decode --op rms_norm -- vllm serve /models/qwen
    """
    if sum(map(bool, (program, is_listing, remove))) != 1:
        raise click.UsageError("give a command after --, or --list, or --remove NAME")
    request = invocation.as_last_rebuild() if program else invocation.anywhere()
    session = Session.open(request, output.events(), need_toolchain=False)
    if remove:
        recordings.remove(session.store, remove)
        output.print_json({"ok": True, "removed": remove}) if as_json else output.echo(f"removed '{remove}'")
    elif is_listing:
        _list(session, as_json)
    else:
        made = record(session, RecordOptions(name, ops, limit * 1e9), program)
        if as_json:
            output.print_json(
                {"ok": True, **_report(name, made), "warnings": session.events.texts("warning")}
            )
            return
        rows = [
            [call.op, str(call.count), "no data" * bool(call.lacks), call.in_words] for call in made.calls
        ]
        output.print_table(["op", "calls", "", "arguments"], rows)
        output.echo(
            f"recorded {units.plural(len(rows), 'signature')} as '{name}', in {units.size(made.size)}"
        )


def _report(name: str, made: Recording) -> dict[str, object]:
    calls = [
        {"op": call.op, "arguments": call.in_words, "count": call.count, "lacks": call.lacks or None}
        for call in made.calls
    ]
    return {"name": name, "created": made.created, "command": made.command, "size": made.size, "calls": calls}


def _list(session: Session, as_json: bool) -> None:
    found = {}
    for name in recordings.names(session.store):
        try:
            found[name] = recordings.load(session.store, name)
        except (BuildkitError, PermissionError) as error:
            session.events.warn(f"'{name}' cannot be read: {error}")
    if as_json:
        output.print_json({"ok": True, "recordings": [_report(name, made) for name, made in found.items()]})
    elif found:
        rows = [
            [
                name,
                time.strftime("%Y-%m-%d %H:%M", time.localtime(made.created)),
                units.size(made.size),
                str(len(made.calls)),
                some(dict.fromkeys(call.op.partition("::")[2] for call in made.calls), 3),
                made.command,
            ]
            for name, made in found.items()
        ]
        output.print_table(["name", "made", "size", "signatures", "ops", "command"], rows)
    else:
        output.echo("no recordings yet: run `buildkit record -- COMMAND`")

"""`buildkit record`."""

import click

from buildkit.base import units
from buildkit.base.errors import BuildkitError, some
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, flag, repeatable, subcommand
from buildkit.model.replay import Recording
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune.record import record

_GIGABYTES = click.FloatRange(0, 1e6, min_open=True)
_LEAST_PERCENT = 0.1


@subcommand("buildkit record --name decode --op rms_norm -- vllm serve /models/qwen")
@click.argument("program", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--name", default="default", help="What to call it: default. One of that name is replaced.")
@repeatable(
    "--op",
    "ops",
    metavar="PATTERN",
    help="Only these, as in 'rms_*'. MODULE:FUNCTION adds a Python function.",
)
@click.option("--limit", type=_GIGABYTES, default=2, metavar="GB", help="The most data to keep: 2.")
@flag("--no-profile", help="Do not sample where the device's time goes.")
@flag("--list", "is_listing", help="List the recordings.")
@click.option("--remove", metavar="NAME", help="Delete a recording.")
def command(
    invocation: Invocation,
    program: tuple[str, ...],
    name: str,
    ops: tuple[str, ...],
    limit: float,
    no_profile: bool,
    is_listing: bool,
    remove: str | None,
) -> None:
    """Run a program, and keep calls of the project's ops and functions, with their data.

    Those are its torch ops, its extension modules' functions, and those that launch its Triton kernels.
    `try`, `compare --calls`, `--against` and `sweep` replay them. It also shows where the device's time went.
    """
    if sum(map(bool, (program, is_listing, remove))) != 1:
        raise click.UsageError("give a command after --, or --list, or --remove NAME")
    session = invocation.session(anywhere=not program)
    if remove:
        recordings.remove(session.store, remove)
        return invocation.finish({"removed": remove}, f"removed '{remove}'")
    if is_listing:
        return _list(session, invocation.as_json)
    made = record(session, program, name, ops, limit * 1e9, samples_time=not no_profile)
    rows = [[call.op, str(call.count), "no data" * bool(call.lacks), call.in_words] for call in made.calls]
    if not invocation.as_json:
        output.print_table(["op", "calls", "", "arguments"], rows)
        _show_shares(made)
    text = f"recorded {units.plural(len(rows), 'signature')} as '{name}', in {units.size(made.size)}"
    return invocation.finish(_report(name, made) | {"warnings": session.events.texts("warning")}, text)


def _report(name: str, made: Recording) -> dict[str, object]:
    calls = [
        {"op": call.op, "arguments": call.in_words, "count": call.count, "lacks": call.lacks or None}
        for call in made.calls
    ]
    report = {
        "name": name,
        "created": made.created,
        "command": made.command,
        "size": made.size,
        "calls": calls,
    }
    return report | {"shares": made.shares, "unjudged_percent": made.unjudged_percent}


def _show_shares(made: Recording) -> None:
    if not made.shares:
        return
    rows = [
        [f"{each.percent:.1f}%", each.op.rpartition(":")[2], each.kernel or "", each.source or ""]
        for each in made.shares
        if each.op and each.percent >= _LEAST_PERCENT
    ]
    others = [f"{each.kernel} {each.percent:.1f}%" for each in made.shares if each.kernel and not each.op]
    rows.append([f"{made.unjudged_percent:.1f}%", "cannot be judged", "", some(others, 3)])
    output.echo("")
    output.print_table(["time", "op", "kernel", "source"], rows)


def _list(session: Session, as_json: bool) -> None:
    found = {}
    for name in recordings.names(session.store):
        try:
            found[name] = recordings.load(session.store, name)
        except (BuildkitError, PermissionError) as error:
            session.events.warn(f"'{name}' cannot be read: {error}")
    if as_json:
        output.print_report({"recordings": [_report(name, made) for name, made in found.items()]})
    elif found:
        rows = []
        for name, made in found.items():
            ops = some(dict.fromkeys(call.op.rpartition(":")[2] for call in made.calls), 3)
            sizes = units.size(made.size), str(len(made.calls))
            rows.append([name, output.date(made.created), *sizes, ops, made.command])
        output.print_table(["name", "made", "size", "signatures", "ops", "command"], rows)
    else:
        output.echo("no recordings yet: run `buildkit record -- COMMAND`")

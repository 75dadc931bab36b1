"""`buildkit kernels`: what a build's binaries hold."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from buildkit.base.units import plural
from buildkit.binary.names import demangle, signature
from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option

if TYPE_CHECKING:
    from buildkit.model.kernel import Kernel

_COLUMNS = {
    "code": "code",
    "registers": "regs",
    "scalar_registers": "sregs",
    "spills": "spills",
    "scalar_spills": "sspills",
    "scratch": "scratch",
    "lds": "LDS",
}


@click.command()
@click.argument("build", required=False, shell_complete=completion.builds)
@click.option(
    "--diff",
    "other",
    metavar="BUILD",
    shell_complete=completion.builds,
    help="Show only what changed since this build.",
)
@click.option("--match", default="", metavar="TEXT", help="Only kernels with this in their name.")
@json_option
@click.pass_obj
def command(invocation: Invocation, build: str | None, other: str | None, match: str, as_json: bool) -> None:
    """List a build's kernels, with their registers, spills, scratch and LDS.

    BUILD is an id or a name, by default the pinned build.

    \b
    Example:
      buildkit kernels --diff baseline --match LLGemm1
    """
    from buildkit.binary import kernels
    from buildkit.builds import kernels as stored
    from buildkit.session import Session

    session = Session(invocation.as_last_rebuild(), output.events(), need_toolchain=False)
    record, before = stored.choose(session, build), session.store.find(other) if other else None
    changes, total = [], 0
    for target in dict.fromkeys([*record.targets, *(before.targets if before else ())]):
        found = stored.of_target(session, record, target)
        old = stored.of_target(session, before, target) if before else []
        changes += [(target, change) for change in kernels.diff(old, found)]
        total += len(found)
    names = demangle(change.kernel.name for _, change in changes)
    shown = [
        (target, name, change) for (target, change), name in zip(changes, names, strict=True) if match in name
    ]
    shown.sort(key=lambda row: (row[0], row[2].kernel.arch, row[1]))
    if as_json:
        entries = [
            {"target": target, "arch": change.kernel.arch, "name": name, "symbol": change.kernel.name}
            | (
                {"before": _figures(change.before), "after": _figures(change.after)}
                if before
                else _figures(change.after) or {}
            )
            for target, name, change in shown
        ]
        listing = {"since": before.id, "changes": entries} if before else {"kernels": entries}
        output.print_json({"ok": True, "build": record.id, "total": total, **listing})
        return
    rows = []
    for target, name, change in shown:
        note = f"  ({kernels.figures(change)})" if before and None in change else ""
        rows.append([target, change.kernel.arch, *_cells(change), signature(name) + note])
    if rows:
        output.print_table(["target", "arch", *_COLUMNS.values(), "kernel"], rows)
    summary = f"build {record.id} has {plural(total, 'kernel')}"
    if before:
        summary += f"; {len(changes)} changed since build {before.id}"
    output.echo(summary + (f"; {len(rows)} shown" if match else ""))


def _figures(kernel: "Kernel | None") -> dict[str, object] | None:
    return {key: getattr(kernel, key) for key in _COLUMNS} if kernel else None


def _cells(versions: Sequence["Kernel | None"]) -> list[str]:
    """A figure that moved shows both values."""
    columns = zip(*(figures.values() for figures in map(_figures, versions) if figures), strict=True)
    return [
        " → ".join(dict.fromkeys("-" if value is None else str(value)[:8] for value in values))
        for values in columns
    ]

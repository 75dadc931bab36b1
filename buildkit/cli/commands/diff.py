"""`buildkit diff`."""

import click

from buildkit.base.errors import some
from buildkit.binary import kernels
from buildkit.binary.names import signature
from buildkit.builds import difference
from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.session import Session

_MOST_KERNELS = 20


@click.command()
@click.argument("a", shell_complete=completion.builds)
@click.argument("b", shell_complete=completion.builds)
@json_option
@click.pass_obj
def command(invocation: Invocation, a: str, b: str, as_json: bool) -> None:
    """Show how two stored builds differ: in their sources, their settings and their kernels.

    \b
    Example:
      buildkit diff before tile-64
    """
    session = Session.open(invocation.as_last_rebuild(), output.events(), need_toolchain=False)
    report, rows = difference.between(session, session.store.find(a), session.store.find(b))
    if as_json:
        output.print_report(report)
        return
    output.print_diff(report.patch or "")
    lines = [("sources", some(report.files, 20)), ("outside", some(report.outside))]
    for each in report.settings:
        known = f"{each.a or '(not given)'} → {each.b or '(not given)'}" if each.a or each.b else "differs"
        lines.append(("setting", f"{each.name} {known}"))
    for _, name, change in rows[:_MOST_KERNELS]:
        lines.append(
            ("kernel", f"{signature(name)}  {change.kernel.arch}  {kernels.figures(change) or 'other code'}")
        )
    if len(rows) > _MOST_KERNELS:
        lines.append(
            ("", f"`buildkit kernels {report.b} --diff {report.a}` lists all {len(rows)} kernels that differ")
        )
    for label, text in [line for line in lines if line[1]] or [("", "they were built from the same inputs")]:
        output.echo(output.labelled(label, text))

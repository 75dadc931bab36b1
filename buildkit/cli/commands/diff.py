"""`buildkit diff`."""

from buildkit.base.errors import some
from buildkit.binary import kernels
from buildkit.binary.names import signature
from buildkit.builds import difference
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, build_argument, subcommand

_MOST_KERNELS = 20


@subcommand("buildkit diff before tile-64")
@build_argument("a")
@build_argument("b")
def command(invocation: Invocation, a: str, b: str) -> None:
    """Show how two stored builds differ: in their sources, their settings and their kernels."""
    session = invocation.session()
    report, rows = difference.between(session, session.store.find(a), session.store.find(b))
    if invocation.as_json:
        output.print_report(report)
        return
    output.print_diff(report.patch or "")
    lines = [("sources", some(report.files, 20)), ("outside", some(report.outside))]
    for each in report.settings:
        known = f"{each.a or '(not given)'} → {each.b or '(not given)'}" if each.a or each.b else "differs"
        lines.append(("setting", f"{each.name} {known}"))
    for _, name, change in rows[:_MOST_KERNELS]:
        moved = kernels.figures(change) or "other code"
        lines.append(("kernel", f"{signature(name)}  {change.kernel.arch}  {moved}"))
    if len(rows) > _MOST_KERNELS:
        listing = f"buildkit kernels {report.b} --diff {report.a}"
        lines.append(("", f"`{listing}` lists all {len(rows)} kernels that differ"))
    for label, text in [line for line in lines if line[1]] or [("", "they were built from the same inputs")]:
        output.say(label, text)

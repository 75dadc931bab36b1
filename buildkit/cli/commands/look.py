"""`buildkit history`, `show` and `diff`: looking at stored builds."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.binary import kernels
from buildkit.binary.names import signature
from buildkit.builds import difference, history
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, build_argument, subcommand
from buildkit.model.record import Compile

_HTML = "Write it as one page, by default beside its record."
_MOST_KERNELS = 20


@subcommand("buildkit history")
def history_command(invocation: Invocation) -> None:
    """List the stored builds, newest first. * marks the pinned one."""
    report = history.history(invocation.session(anywhere=True))
    if invocation.as_json:
        return output.print_report(report)
    rows = [
        (
            f"{'*' if build.pinned else ' '} {build.id}",
            ", ".join(build.names),
            output.date(build.created),
            " ".join(build.targets),
            " ".join(build.archs),
            units.duration(build.seconds),
            " ".join(f"{name}={value}" for name, value in build.values.items()) or some(build.changed, 2),
            _verdict(build),
        )
        for build in report.builds
    ]
    if not rows:
        return output.echo("no builds yet: run `buildkit rebuild`")
    return output.print_table(("  build", "name", "made", "targets", "archs", "took", "changed", ""), rows)


def _verdict(build: history.BuildSummary) -> str:
    if not build.replay or build.replay.is_right:
        return build.replay.summary if build.replay else ""
    return click.style(build.replay.summary + ("" if build.pinned else ": not installed"), fg="red")


@subcommand("buildkit show 12 --html build-12.html")
@build_argument("build")
@click.option("--html", is_flag=False, flag_value="", metavar="[FILE]", help=_HTML)
def show_command(invocation: Invocation, build: str, html: str | None) -> None:
    """Show a build and its evidence. BUILD is an id or a name."""
    session = invocation.session()
    record = session.store.find(build)
    report = history.show(session, record)
    if html is not None:
        from buildkit.cli import build_page
        from buildkit.verify.build_report import report_on

        path = Path(html or session.store.build_folder(record.id) / "build.html").absolute()
        build_page.write(path, report_on(session, record), report.names)
        invocation.finish(output.fields(report) | {"html": path}, f"wrote {path}")
    elif invocation.as_json:
        output.print_report(report)
    else:
        for label, text in _lines(report):
            if text:
                output.say(label, str(text))


def _lines(report: history.ShowReport) -> list[tuple[str, object]]:
    title = [str(report.id), *report.names, "(pinned)" if report.pinned else ""]
    made = output.date(report.created, seconds=True)
    commits = {"head": report.head, "baseline": report.baseline}
    lines: list[tuple[str, object]] = [
        ("build", "  ".join(title).rstrip()),
        ("made", f"{made} in {units.duration(report.seconds)}  preset {report.preset}  {report.python}"),
        ("source", "  ".join(f"{name} {commit[:12]}" for name, commit in commits.items() if commit)),
        ("changed", some(report.changed, 20)),
        ("values", " ".join(f"{name}={value}" for name, value in report.values.items())),
        ("replay", report.replay and report.replay.summary),
    ]
    for name, target in report.targets.items():
        remark = "stale" if name in report.stale else "" if name in report.built else "from an earlier build"
        lines.append(("target", f"{name}  {' '.join(target.archs)}  {remark}".rstrip()))
        lines.append(("unproven", target.arch_unproven))
        lines.append(("hipified", some(target.hipified, 20)))
        for unit in target.compiles:
            took = units.duration(unit.seconds) if unit.outcome == "compiled" else ""
            words = [unit.source, unit.method, took, _standing(target, unit)]
            lines.append((unit.outcome, "  ".join(filter(None, words))))
        for path in target.libraries:
            file, label = target.files[path], "linked" if target.linked else "library"
            lines.append((label, f"{path}  {units.size(file.size)}  sha256 {file.sha256}"))
        lines.append(("ops", some(target.ops, 10)))
    for path, sha256 in report.package_files.items():
        lines.append(("package", f"{path}  {f'sha256 {sha256[:12]}' if sha256 else 'deleted'}"))
    for run in report.runs:
        lines.append(("run", f"{'passed' if run.ok else 'failed'}  {run.workload}"))
    return [*lines, ("patch", report.patch), ("log", report.log), ("events", report.events)]


def _standing(target: history.TargetDetails, unit: Compile) -> str:
    if unit.method == "plain":
        return ""
    if unit.source in target.differing:
        return click.style("known to differ from a plain compile", fg="red")
    return "unconfirmed" if unit.source in target.unconfirmed else "confirmed"


@subcommand("buildkit diff before tile-64")
@build_argument("a")
@build_argument("b")
def diff_command(invocation: Invocation, a: str, b: str) -> None:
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

"""`buildkit show`."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.builds import history
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, build_argument, subcommand
from buildkit.model.record import Compile

_HTML = "Write it as one page, by default beside its record."


@subcommand("buildkit show 12 --html build-12.html")
@build_argument("build")
@click.option("--html", is_flag=False, flag_value="", metavar="[FILE]", help=_HTML)
def command(invocation: Invocation, build: str, html: str | None) -> None:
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

"""`buildkit status`."""

from buildkit.base import secrets
from buildkit.base.errors import Failure, some
from buildkit.builds import history
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, project_options, subcommand
from buildkit.rebuild import report, status
from buildkit.session import Session


@subcommand("buildkit status")
@project_options
def command(invocation: Invocation) -> None:
    """Compare what is edited, built and installed.

    Exits with 1 unless the environment holds a build of the checkout as it is now.
    """
    session = Session.open(invocation.anywhere(), output.events())
    report.say_choices(session)
    found = status.status(session)
    if not invocation.as_json:
        _show(found)
    project = session.project
    if found.problems:
        hint = "Run `buildkit rebuild`." if project.has_checkout else "Run `buildkit use FILE`."
        if found.replay and found.replay.is_wrong:
            hint = f"Mend the edit, and run `buildkit rebuild --against {found.replay.a}`."
        raise Failure("out-of-date", "; ".join(found.problems), hint, **output.fields(found))
    rest = ", and is what the checkout gives" if project.has_checkout else ""
    if values := project.defined | project.constants:
        given = some(f"{name}={secrets.shown(name, text)}" for name, text in values.items())
        rest += f" with {given}. That is in no file, and the next rebuild drops it"
    invocation.finish(found, f"build {found.build} is installed{rest}")


def _show(found: status.StatusReport) -> None:
    rows = []
    for name, target in found.targets.items():
        built = f"build {target.built}" if target.built else "no"
        sha256 = target.sha256 if target.installed else None
        installed = f"build {found.build}  sha256 {sha256[:12]}" if sha256 else "no"
        rows.append((name, some(target.edited, 3) or "no", built, installed))
    if rows:
        output.print_table(("target", "edited", "built", "installed"), rows)
    for node in found.nodes:
        output.echo(f"node {node.name} holds {node.holds}")
    if found.package_files:
        output.echo(f"differs from {found.baseline or 'the installed package'}: {some(found.package_files)}")
    if found.build and found.unconfirmed:
        remark = history.unconfirmed_remark(found.build, found.unconfirmed)
        output.echo(f"{remark}. Run `buildkit audit --quick`")

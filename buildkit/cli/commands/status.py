"""`buildkit status`."""

import click

from buildkit.base import secrets
from buildkit.base.errors import Failure, some
from buildkit.builds import history
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option, project_options
from buildkit.rebuild import report, status
from buildkit.session import Session


@click.command()
@project_options
@json_option
@click.pass_obj
def command(invocation: Invocation, /, as_json: bool, **flags: object) -> None:
    """Compare what is edited, built and installed.

    Exits with 1 unless the environment holds a build of the checkout as it is now.

    \b
    Example:
      buildkit status
    """
    session = Session.open(invocation.anywhere(None, **flags), output.events())
    report.say_choices(session)
    found = status.status(session)
    if not as_json:
        rows = [
            (
                name,
                some(target.edited, 3) or "no",
                f"build {target.built}" if target.built else "no",
                f"build {found.build}  sha256 {target.sha256[:12]}"
                if target.installed and target.sha256
                else "no",
            )
            for name, target in found.targets.items()
        ]
        if rows:
            output.print_table(("target", "edited", "built", "installed"), rows)
        for node in found.nodes:
            output.echo(f"node {node.name} holds {node.holds}")
        if found.package_files:
            against = found.baseline or "the installed package"
            output.echo(f"differs from {against}: {some(found.package_files)}")
        if found.build and found.unconfirmed:
            output.echo(
                f"{history.unconfirmed_remark(found.build, found.unconfirmed)}. Run `buildkit audit --quick`"
            )
    if found.problems:
        hint = "Run `buildkit rebuild`." if session.project.has_checkout else "Run `buildkit use FILE`."
        if found.replay and found.replay.is_wrong:
            hint = f"Mend the edit, and run `buildkit rebuild --against {found.replay.a}`."
        raise Failure("out-of-date", "; ".join(found.problems), hint, **output.fields(found))
    if as_json:
        output.print_report(found)
    else:
        rest = ", and is what the checkout gives" if session.project.has_checkout else ""
        project = session.project
        if given := [
            f"{name}={secrets.shown(name, text)}"
            for name, text in (project.defined | project.constants).items()
        ]:
            rest += f" with {some(given)}. That is in no file, and the next rebuild drops it"
        output.echo(f"build {found.build} is installed{rest}")

"""`buildkit use`."""

from pathlib import Path

import click

from buildkit.builds import switch
from buildkit.builds.exports import archive, receive
from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option, overwrite_option
from buildkit.project import last_flags
from buildkit.session import Session, exclusive


@click.command()
@click.argument("build", metavar="BUILD|FILE", shell_complete=completion.builds)
@overwrite_option
@click.option("--python", metavar="PATH", help="The service's interpreter.")
@click.option("--arch", metavar="ARCHS", help="The archs that a FILE must have code for, if not the cards'.")
@json_option
@click.pass_obj
def command(invocation: Invocation, /, build: str, overwrite: bool, as_json: bool, **flags: object) -> None:
    """Install a stored build by its id or name, or a file that `export` wrote.

    The next `rebuild` goes back to the checkout. A FILE needs no checkout.

    \b
    Example:
      buildkit use tile-64
    """
    events, path, manifest = output.events_of_install(), Path(build), None
    if "/" in build or (build.endswith((archive.SUFFIX, ".whl")) and path.exists()):
        manifest = receive.manifest_of(path)
    request = invocation.anywhere(manifest.record.package if manifest else None, **flags)
    if manifest:
        receive.require_fit(Session.open(request, events, need_toolchain=False), path, manifest)
    with exclusive(request, events, need_toolchain=False) as session:
        record = receive.take_in(session, path, manifest) if manifest else session.store.find(build)
        report = switch.use(session, record, overwrite=overwrite)
        if any(flags.values()) and not session.project.has_checkout:
            with events.optional("other commands will not know this one's flags"):
                last_flags.save(session.project.work.path.parent, flags)
    if as_json:
        output.print_report(report)

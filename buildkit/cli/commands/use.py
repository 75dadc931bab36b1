"""`buildkit use`."""

from pathlib import Path

import click

from buildkit.builds import switch
from buildkit.builds.exports import archive, receive
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, build_argument, overwrite_option, python_option, subcommand
from buildkit.project import last_flags
from buildkit.session import Session, exclusive


@subcommand("buildkit use tile-64")
@build_argument("build", metavar="BUILD|FILE")
@overwrite_option
@python_option
@click.option("--arch", metavar="ARCHS", help="The archs that a FILE must have code for, if not the cards'.")
def command(invocation: Invocation, build: str, overwrite: bool) -> None:
    """Install a stored build by its id or name, or a file that `export` wrote.

    The next `rebuild` goes back to the checkout. A FILE needs no checkout.
    """
    events, path, manifest = output.events_of_install(), Path(build), None
    if "/" in build or (build.endswith((archive.SUFFIX, ".whl")) and path.exists()):
        manifest = receive.manifest_of(path)
    request = invocation.anywhere(manifest.record.package if manifest else None)
    if manifest:
        receive.require_fit(Session.open(request, events, need_toolchain=False), path, manifest)
    with exclusive(request, events, need_toolchain=False) as session:
        record = receive.take_in(session, path, manifest) if manifest else session.store.find(build)
        report = switch.use(session, record, overwrite=overwrite)
        if any(invocation.flags.values()) and not session.project.has_checkout:
            with events.optional("other commands will not know this one's flags"):
                last_flags.save(session.project.work.path.parent, invocation.flags)
    invocation.finish(report)

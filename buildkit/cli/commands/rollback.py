"""`buildkit rollback`."""

from buildkit.builds import switch
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, overwrite_option, subcommand
from buildkit.session import exclusive


@subcommand("buildkit rollback")
@overwrite_option
def command(invocation: Invocation, overwrite: bool) -> None:
    """Install the build that was pinned before. Repeat to go further back."""
    with exclusive(invocation.anywhere(), output.events_of_install(), need_toolchain=False) as session:
        report = switch.rollback(session, overwrite=overwrite)
    invocation.finish(report)

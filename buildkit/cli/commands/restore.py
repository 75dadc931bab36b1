"""`buildkit restore`."""

from buildkit.builds import switch
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, subcommand
from buildkit.session import exclusive


@subcommand("buildkit restore")
def command(invocation: Invocation) -> None:
    """Put the environment back as it was before buildkit. The builds stay stored."""
    with exclusive(invocation.anywhere(), output.events_of_install(), need_toolchain=False) as session:
        report = switch.restore(session)
    invocation.finish(report)

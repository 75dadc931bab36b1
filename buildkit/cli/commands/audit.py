"""`buildkit audit`."""

import contextlib
import signal

from buildkit.cli import output
from buildkit.cli.invocation import Invocation, flag, subcommand, what_to_build


@subcommand("buildkit audit --quick")
@flag("--quick", help="Compile only the accelerated objects that no plain compile has confirmed.")
@flag("--strict", help="Also fail if anything is unproven.")
# What `watch` runs while it is idle.
@flag("--background", hidden=True)
@what_to_build
def command(
    invocation: Invocation, targets: tuple[str, ...], quick: bool, strict: bool, background: bool
) -> None:
    """Check the pinned build's code against a clean, uncached, plain build.

    A source whose accelerated object differs is compiled plainly from then on.
    """
    # In the background, being ended for a save is no error.
    with contextlib.suppress(KeyboardInterrupt) if background else contextlib.nullcontext():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        from buildkit.audit import report
        from buildkit.session import exclusive

        events = output.events(progress=not background)
        with exclusive(invocation.as_last_rebuild(), events, patient=background) as session:
            if quick or background:
                found = report.quick(session, list(targets), again=not background)
            else:
                found = report.audit(session, list(targets))
        if strict:
            report.require_nothing_unproven(found)
        invocation.finish(found)

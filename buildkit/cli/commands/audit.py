"""`buildkit audit`."""

import contextlib
import signal

import click

from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, assigning_options, json_option, project_options


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...", shell_complete=completion.targets)
@click.option(
    "--quick", is_flag=True, help="Compile only the accelerated objects that no plain compile has confirmed."
)
@click.option("--strict", is_flag=True, help="Also fail if anything is unproven.")
# What `watch` runs while it is idle.
@click.option("--background", is_flag=True, hidden=True)
@assigning_options
@project_options
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    targets: tuple[str, ...],
    quick: bool,
    strict: bool,
    background: bool,
    as_json: bool,
    **flags: object,
) -> None:
    """Check the pinned build's code against a clean, uncached, plain build.

    A source whose accelerated object differs is compiled plainly from then on.

    \b
    Example:
      buildkit audit --quick
    """
    names = list(targets)
    # In the background, being ended for a save is no error.
    with contextlib.suppress(KeyboardInterrupt) if background else contextlib.nullcontext():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        from buildkit.audit import report as audit
        from buildkit.session import exclusive

        with exclusive(
            invocation.as_last_rebuild(**flags), output.events(progress=not background), patient=background
        ) as session:
            report = (
                audit.quick(session, names, again=not background)
                if quick or background
                else audit.audit(session, names)
            )
        if strict:
            audit.require_nothing_unproven(report)
        if as_json:
            output.print_report(report)

"""`buildkit init`."""

from buildkit.cli.invocation import Invocation, machine_options, subcommand
from buildkit.doctor.init import init


@subcommand("buildkit init --arch gfx936")
@machine_options
def command(invocation: Invocation) -> None:
    """Write a buildkit.toml from what is detected. Nothing is overwritten."""
    report = init(invocation.request())
    rest = f"fill in {' and '.join(report.missing)}, then run" if report.missing else "next, run"
    invocation.finish(report, f"wrote {report.path}: {rest} `buildkit doctor`")

"""`buildkit watch`."""

import click

from buildkit.base.errors import BuildkitError
from buildkit.cli import completion, output, replay_view
from buildkit.cli.invocation import Invocation, assigning_options, overwrite_option, project_options
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.report import RebuildReport
from buildkit.rebuild.watch import RebuildWatcher


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...", shell_complete=completion.targets)
@click.option(
    "--poll", is_flag=True, help="Poll instead of using inotify, as is done anyway on a network disk."
)
@click.option("--exec", "after", metavar="CMD", help="Run this shell command after each good install.")
@overwrite_option
@replay_view.against_options
@assigning_options
@project_options
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON per build, as `rebuild` does.")
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    targets: tuple[str, ...],
    poll: bool,
    after: str | None,
    overwrite: bool,
    against: replay_view.Against,
    as_json: bool,
    **flags: object,
) -> None:
    """Rebuild now, and then on every save, until Ctrl-C.

    \b
    Example:
      buildkit watch _rocm_C --exec 'python bench_gemm.py'
    """

    def show(result: RebuildReport | BuildkitError) -> None:
        if isinstance(result, BuildkitError):
            output.show_error(result, as_json=as_json)
        elif as_json:
            output.print_report(result)

    request, events = invocation.request(**flags), output.events()
    with against.judge(request, events) as judge:
        options = RebuildOptions(targets, overwrite=overwrite, judge=judge)
        RebuildWatcher(request, options, after, events, show).run(poll=poll)

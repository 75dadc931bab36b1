"""`buildkit watch`."""

import functools

import click

from buildkit.cli import output, replay_view
from buildkit.cli.invocation import Invocation, flag, overwrite_option, subcommand, what_to_build
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.watch import RebuildWatcher

_JSON = "Print one line of JSON per build, as `rebuild` does."


@subcommand("buildkit watch _rocm_C --exec 'python bench_gemm.py'", json_help=_JSON)
@flag("--poll", help="Poll instead of using inotify, as is done anyway on a network disk.")
@click.option("--exec", "after", metavar="CMD", help="Run this shell command after each good install.")
@overwrite_option
@replay_view.against_options
@what_to_build
def command(
    invocation: Invocation,
    targets: tuple[str, ...],
    poll: bool,
    after: str | None,
    overwrite: bool,
    against: replay_view.Against,
) -> None:
    """Rebuild now, and then on every save, until Ctrl-C."""
    show = functools.partial(output.print_result, as_json=invocation.as_json)
    request, events = invocation.request(), output.events()
    with against.judge(request, events) as judge:
        options = RebuildOptions(targets, overwrite=overwrite, judge=judge)
        RebuildWatcher(request, options, after, events).run(show, poll=poll)

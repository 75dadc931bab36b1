"""`buildkit try`."""

import contextlib
import functools

import click

from buildkit.base.errors import BuildkitError
from buildkit.cli import completion, output, replay_view
from buildkit.cli.invocation import (
    Invocation,
    assigning_options,
    json_option,
    project_options,
    refuse_options,
)
from buildkit.model.draft import TrialReport
from buildkit.model.replay import ReplayOptions
from buildkit.tune.trial import TrialOptions, Trials


class EndsWithCommand(click.Command):
    """Takes the words after `--` for a command, where click would take them for more targets."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["program"] = args[end + 1 :]
        if args[end:] == ["--"] and not ctx.resilient_parsing:
            raise click.UsageError("give a command after --", ctx)
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


@click.command("try", cls=EndsWithCommand)
@click.argument("targets", nargs=-1, metavar="[TARGET]...", shell_complete=completion.targets)
@click.option(
    "--against",
    metavar="BUILD",
    shell_complete=completion.builds,
    help="Compare with this build, and not with the pinned one.",
)
@click.option("--watch", is_flag=True, help="Do so on every save, until Ctrl-C.")
@click.option("--poll", is_flag=True, help="With --watch: poll instead of using inotify.")
@replay_view.replay_options
@assigning_options
@project_options
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    targets: tuple[str, ...],
    program: list[str],
    against: str | None,
    watch: bool,
    poll: bool,
    replaying: ReplayOptions,
    as_json: bool,
    **flags: object,
) -> None:
    """Try an edit in seconds, on a draft that is never installed.

    It shows the kernels that changed, and replays the latest recording against the pinned build.
    With a COMMAND, it runs that on the draft instead, and exits with its code.

    \b
    Example:
      buildkit try -- python bench_gemm.py
    """
    if program:
        refuse_options(replay_view.NAMES, "is for a replay, not for a command")
    if poll and not watch:
        raise click.UsageError("--poll needs --watch")

    def show(result: TrialReport | BuildkitError) -> None:
        if isinstance(result, BuildkitError):
            output.show_error(result, as_json=as_json)
        elif as_json:
            output.print_report(result, ok=not result.exit_code)

    request, events = invocation.as_last_rebuild(**flags)._replace(with_last_values=False), output.events()
    options = TrialOptions(targets, against, replaying, program, keeps_stdout=as_json)
    with contextlib.closing(
        Trials(request, options, functools.partial(replay_view.show, err=True))
    ) as trials:
        if watch:
            from buildkit.session import Session
            from buildkit.tune.trial import TrialWatcher

            TrialWatcher(trials, Session.open(request, events).project, events, show).run(poll=poll)
        report = trials.run(events)
    show(report)
    if report.exit_code:
        raise click.exceptions.Exit(report.exit_code)

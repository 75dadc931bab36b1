"""`buildkit try`."""

import contextlib
import functools
import signal

import click

from buildkit.base.errors import BuildkitError
from buildkit.cli import kernel_view, output, replay_view
from buildkit.cli.invocation import (
    Invocation,
    build_option,
    flag,
    refuse_options,
    repeatable,
    subcommand,
    what_to_build,
)
from buildkit.model.draft import TrialReport
from buildkit.model.replay import ReplayOptions
from buildkit.tune.trial import TrialOptions, Trials
from buildkit.tune.trial_watcher import TrialWatcher, compile_ahead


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


@subcommand("buildkit try -- python bench_gemm.py", name="try", cls=EndsWithCommand)
@build_option("--against", help="Compare with this build, and not with the pinned one.")
@repeatable(
    "--kernel", "kernels", metavar="PATTERN", help="Draft only these kernels, and show their registers."
)
@flag("--asm", help="With --kernel: show how their instructions changed.")
# What --watch runs while it is idle.
@flag("--background", hidden=True)
@flag("--watch", help="Do so on every save, until Ctrl-C.")
@flag("--poll", help="With --watch: poll instead of using inotify.")
@replay_view.replay_options
@what_to_build
def command(
    invocation: Invocation,
    targets: tuple[str, ...],
    program: list[str],
    against: str | None,
    kernels: tuple[str, ...],
    asm: bool,
    background: bool,
    watch: bool,
    poll: bool,
    replaying: ReplayOptions,
) -> None:
    """Try an edit in seconds, on a draft that is never installed.

    It shows the kernels that changed, and replays the latest recording against the pinned build.
    With a COMMAND, it runs that on the draft instead, and exits with its code.
    With --kernel it only compiles, and needs no GPU.
    """
    if program:
        refuse_options(replay_view.NAMES, "is for a replay, not for a command")
    if kernels:
        refuse_options(replay_view.NAMES, "is for a replay, and --kernel runs nothing")
    if kernels and program:
        raise click.UsageError("a command needs all kernels: leave out --kernel")
    if asm and not kernels:
        raise click.UsageError("--asm needs --kernel PATTERN")
    if poll and not watch:
        raise click.UsageError("--poll needs --watch")

    def show(result: TrialReport | BuildkitError) -> None:
        ok = isinstance(result, TrialReport) and not result.exit_code
        if kernels and isinstance(result, TrialReport) and not invocation.as_json:
            kernel_view.show_listings(result.asm, are_diffs=result.against is not None)
            kernel_view.show_table(result.kernels, notes_new=result.against is not None)
        output.print_result(result, as_json=invocation.as_json, ok=ok)

    request, events = invocation.as_last_rebuild()._replace(with_last_values=False), output.events()
    if background:
        # Being ended for a save is no error, and the next command meets any other again.
        with contextlib.suppress(KeyboardInterrupt, BuildkitError):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            compile_ahead(request, targets, events)
        return
    options = TrialOptions(targets, against, replaying, program, invocation.as_json, kernels, asm, watch)
    show_replay = functools.partial(replay_view.show, err=True)
    with contextlib.closing(Trials(request, options, show_replay)) as trials:
        if watch:
            TrialWatcher(trials, events).run(show, poll=poll)
        report = trials.run(events)
    show(report)
    if report.exit_code:
        raise click.exceptions.Exit(report.exit_code)

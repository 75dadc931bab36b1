"""`try`: makes a draft, and then replays a recording on it or runs a command in its view."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import asdict, replace

from buildkit.backends.api import Timeline
from buildkit.base import process
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.base.events import Events
from buildkit.builds import kernels
from buildkit.install import view
from buildkit.model.draft import DraftedTarget, Instances, TrialReport
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions
from buildkit.project.resolve import Request
from buildkit.rebuild import pipeline, storage
from buildkit.rebuild.options import Hooks, Rebuilding, RebuildOptions
from buildkit.rebuild.pipeline import Draft
from buildkit.rebuild.report import say_instances, say_kernels
from buildkit.rebuild.stamp import nothing_to_try
from buildkit.session import Session, taken_over
from buildkit.store import recordings
from buildkit.tune import foreground

if TYPE_CHECKING:
    from buildkit.tune.replay import Replayer


_NO_RECORDING = "there is no recording. `record` makes one, and `try -- COMMAND` runs anything"


class TrialOptions(NamedTuple):
    targets: Sequence[str]
    # The build to compare with, if not the pinned one.
    against: str | None
    replaying: ReplayOptions
    command: Sequence[str]
    # Whether standard output is kept for the report, so that the command's goes to standard error.
    keeps_stdout: bool
    # Globs for the only kernels to draft and show, if any; and whether with their instructions.
    kernels: Sequence[str] = ()
    asm: bool = False
    is_watching: bool = False


class Trials:
    """Tries drafts, and keeps the replay's workers from one to the next."""

    def __init__(self, request: Request, options: TrialOptions, show: Callable[[Replay], None]) -> None:
        self.request, self.options, self._show = request, options, show
        self._stack = contextlib.ExitStack()
        self._replayer: Replayer | None = None
        self._has_replayed = False
        # Under --watch, a folder for the compilers that stay alive between drafts.
        self._parking = (
            self._stack.enter_context(tempfile.TemporaryDirectory()) if options.is_watching else ""
        )

    def close(self) -> None:
        self._stack.close()

    def run(
        self, events: Events, hooks: Hooks | None = None, is_obsolete: Callable[[], bool] | None = None
    ) -> TrialReport:
        """Tries one draft, and raises if the replay finds it wrong. A command is interrupted once it `is_obsolete`."""
        report = self._try(events, hooks or Hooks(), is_obsolete)
        return replace(report, warnings=events.texts("warning"))

    def _try(self, events: Events, hooks: Hooks, is_obsolete: Callable[[], bool] | None) -> TrialReport:
        options, timeline = self.options, Timeline()
        session = Session.open(self.request, events)
        baseline = self._baseline(session)
        replays = self._prepare_replay(session, baseline)
        steps = RebuildOptions(options.targets, install=False, draft=True, load=bool(options.command))
        with tempfile.TemporaryDirectory() as folder:
            with taken_over(session) as session, storage.logs(session):
                run = Rebuilding(session, steps, hooks, timeline, None)
                if options.kernels:
                    from buildkit.tune.chosen_kernels import try_kernels

                    return try_kernels(run, baseline, options.kernels, asm=options.asm)
                if baseline and replays:
                    return self._replayed(run, baseline, Path(folder))
                draft = pipeline.draft(run, Path(folder))
                report = self._report(run, draft, baseline)
                if not options.command:
                    if not self._has_nothing_to_try(draft):
                        events.say("note", f"its results and its speed were not checked: {_NO_RECORDING}")
                    return report
                given = {**draft.package_files, **draft.outputs}
                private = view.make(session.site, given, draft.libraries(), Path(folder))
            # With no lock held, as a server may run for hours.
            return self._run_command(session, report, private, is_obsolete)

    def get_ready(self, give_up: Callable[[], None]) -> Instances | None:
        """Does what the next replay would wait for, such as a first run of A. Returns what its draft will hold."""
        if not self._replayer:
            return None
        from buildkit.tune import drafts

        # The next replay meets the same error, and reports it.
        with contextlib.suppress(BuildkitError, OSError):
            session = Session.open(self.request, Events())
            if baseline := self._baseline(session):
                if not self._has_replayed:
                    self._replayer.rehearse(session, baseline, give_up, launchers=True)
                    self._has_replayed = True
                self._replayer.expect_an_edit(session, baseline)
                drafter = drafts.Drafter(session, baseline, self._replayer, self._parking)
                return drafter.instances if drafter.launches_kernels else None
        return None

    def _baseline(self, session: Session) -> Record | None:
        return session.store.find(self.options.against) if self.options.against else session.pinned()

    def _prepare_replay(self, session: Session, baseline: Record | None) -> bool:
        """Starts the workers, which import torch during the compile. Returns whether there is a replay."""
        replaying = self.options.replaying
        is_asked_for = not (self.options.command or self.options.kernels)
        if not (is_asked_for and (replaying.calls or recordings.latest(session.store))):
            return False
        if not baseline:
            hint = "Run `buildkit rebuild` before the edit, or name a build with --against."
            raise UsageError("unknown-build", "no build is pinned to replay the calls against", hint)
        from buildkit.tune import replay

        if not self._replayer:
            self._replayer = self._stack.enter_context(
                replay.replayer(session.project, replaying, keeps_calls=self.options.is_watching)
            )
        self._replayer.warm_up(session, baseline)
        return True

    def _has_nothing_to_try(self, draft: Draft) -> bool:
        options = self.options
        return draft.is_pinned and not (options.against or options.replaying.calls or options.command)

    def _report(self, run: Rebuilding, draft: Draft, baseline: Record | None) -> TrialReport:
        session, plan = run.session, draft.plan
        if self._has_nothing_to_try(draft):
            assert plan.pinned
            session.events.say("", nothing_to_try(plan.pinned.id))
            return TrialReport(plan.pinned.id, up_to_date=True)
        compiles = {name: checked.evidence.compiles for name, checked in draft.built.items()}
        count = say_instances(session, draft.parts())
        changes = say_kernels(session, plan, draft.targets(), baseline)
        session.events.say("", f"drafted in {run.took()}; nothing was installed")
        return TrialReport(
            against=baseline.id if baseline else None,
            up_to_date=draft.is_pinned,
            targets={name: DraftedTarget.of(compiles.get(name, [])) for name in plan.names()},
            package_files=sorted(draft.package_files),
            kernels=kernels.as_changed(kernels.rows_of(changes)),
            instances=count,
        )

    def _replayed(self, run: Rebuilding, baseline: Record, folder: Path) -> TrialReport:
        """Drafts and replays, until the draft holds every instance that the verdict needs."""
        from buildkit.tune import drafts, judge, subject, verdict

        assert self._replayer
        session, is_whole, found = run.session, False, None
        drafter = drafts.Drafter(session, baseline, self._replayer, self._parking)
        while not found:
            draft = drafter.draft(run, folder, whole=is_whole)
            report = self._report(run, draft, baseline)
            if self._has_nothing_to_try(draft):
                return report
            try:
                b = subject.of_draft(session, draft, baseline, folder)
                found = self._replayer.replay(session, baseline, b, run.hooks.give_up_if_obsolete)
            except judge.Incomplete as lack:
                is_whole = drafter.learn(session, lack)
        self._has_replayed = True
        self._show(found)
        report = replace(report, replay=found, warnings=session.events.texts("warning"))
        if failure := verdict.failure(found, self.options.replaying):
            failure.details |= asdict(report)
            raise failure
        return report

    def _run_command(
        self,
        session: Session,
        report: TrialReport,
        private: view.View,
        is_obsolete: Callable[[], bool] | None,
    ) -> TrialReport:
        """Runs the command in the draft's view, and adds how it ended to the report."""
        events, command = session.events, self.options.command
        events.say("run", process.quote(command))
        stdout = sys.stderr.fileno() if self.options.keeps_stdout else None
        ended = foreground.run(command, session.project.service_env | private.variables, stdout, is_obsolete)
        if ended.was_interrupted and is_obsolete:
            raise KeyboardInterrupt
        imports = private.imports()
        if ended.was_obsolete:
            events.say("cancel", "a save has made the command's draft obsolete")
        elif copies := imports.other_copies:
            events.warn(f"the command loaded {some(copies)}, which is another copy, not the draft")
        elif not imports.used_the_view:
            events.warn(
                f"the command imported nothing of the draft. If it uses {session.project.package}, it ran another "
                "copy: Python must keep PYTHONPATH, and be started without -I, -E or -S"
            )
        # As a shell reports a signal.
        code = ended.code if ended.code >= 0 else 128 - ended.code
        return replace(report, exit_code=code, other_copies=imports.other_copies)

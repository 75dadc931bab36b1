"""`try`: makes a draft, and then replays a recording on it or runs a command in its view."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import asdict, replace

from buildkit.backends.api import Timeline
from buildkit.base import process
from buildkit.base.errors import UsageError, some
from buildkit.base.events import Events
from buildkit.builds import kernels
from buildkit.install import view
from buildkit.model.draft import DraftedTarget, TrialReport
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions
from buildkit.project.resolve import Request
from buildkit.rebuild import pipeline, storage, watch
from buildkit.rebuild.options import Hooks, Rebuilding, RebuildOptions
from buildkit.rebuild.pipeline import Draft
from buildkit.rebuild.report import say_kernels
from buildkit.rebuild.stamp import nothing_to_try
from buildkit.rebuild.watch import Watcher
from buildkit.session import Session, taken_over
from buildkit.store import recordings
from buildkit.tune import foreground

if TYPE_CHECKING:
    from buildkit.tune.replay import Replayer


_NO_RECORDING = "there is no recording. `record` makes one of torch ops, and `try -- COMMAND` runs anything"


class TrialOptions(NamedTuple):
    targets: Sequence[str]
    # The build to compare with, if not the pinned one.
    against: str | None
    replaying: ReplayOptions
    command: Sequence[str]
    # Whether standard output is kept for the report, so that the command's goes to standard error.
    keeps_stdout: bool


class Trials:
    """Tries drafts, and keeps the replay's workers from one to the next."""

    def __init__(self, request: Request, options: TrialOptions, show: Callable[[Replay], None]) -> None:
        self.request, self.options, self._show = request, options, show
        self._stack = contextlib.ExitStack()
        self._replayer: Replayer | None = None

    def close(self) -> None:
        self._stack.close()

    def run(
        self, events: Events, hooks: Hooks | None = None, is_obsolete: Callable[[], bool] | None = None
    ) -> TrialReport:
        """Tries one draft, and raises if the replay finds it wrong. A command is interrupted once it `is_obsolete`."""
        options, timeline = self.options, Timeline()
        session = Session.open(self.request, events)
        baseline = session.store.find(options.against) if options.against else session.pinned()
        why_no_replay = self._prepare_replay(session, baseline)
        will_run = bool(options.command) or not why_no_replay
        steps = RebuildOptions(options.targets, install=False, draft=True, load=will_run)
        with tempfile.TemporaryDirectory() as folder:
            with taken_over(session) as session, storage.logs(session):
                run = Rebuilding(session, steps, hooks or Hooks(), timeline, None)
                draft = pipeline.draft(run, Path(folder))
                if draft.is_pinned and not (options.against or options.replaying.calls or options.command):
                    pinned = draft.plan.pinned
                    assert pinned
                    events.say("", nothing_to_try(pinned.id))
                    return TrialReport(pinned.id, up_to_date=True, warnings=events.texts("warning"))
                report = _report(session, draft, baseline)
                if options.command:
                    given = {**draft.package_files, **draft.outputs}
                    private = view.make(session.site, given, draft.libraries(), Path(folder))
                events.say("", f"drafted in {run.took()}; nothing was installed")
                if baseline and not why_no_replay:
                    report = self._replayed(session, baseline, draft, report)
            # With no lock held, as a server may run for hours.
            if options.command:
                report = replace(report, **self._run_command(session, private, is_obsolete))
            elif why_no_replay:
                events.say("note", f"its results and its speed were not checked: {why_no_replay}")
        return replace(report, warnings=events.texts("warning"))

    def _prepare_replay(self, session: Session, baseline: Record | None) -> str:
        """Starts the worker, which imports torch during the compile. Returns why nothing is replayed, if so."""
        replaying = self.options.replaying
        if self.options.command:
            return "a command runs instead"
        if not (replaying.calls or recordings.latest(session.store)):
            return _NO_RECORDING
        if not baseline:
            hint = "Run `buildkit rebuild` before the edit, or name a build with --against."
            raise UsageError("unknown-build", "no build is pinned to replay the calls against", hint)
        from buildkit.tune import calls, replay

        calls.require(session, baseline, replaying.calls)
        if not self._replayer:
            self._replayer = self._stack.enter_context(replay.replayer(session.project, replaying))
        self._replayer.first.warm_up()
        return ""

    def _replayed(self, session: Session, baseline: Record, draft: Draft, report: TrialReport) -> TrialReport:
        from buildkit.tune import replay, subject

        assert self._replayer
        found = self._replayer.replay(session, baseline, subject.of_draft(session, draft))
        self._show(found)
        report = replace(report, replay=found, warnings=session.events.texts("warning"))
        if failure := replay.failure(found, self.options.replaying):
            failure.details |= asdict(report)
            raise failure
        return report

    def _run_command(
        self, session: Session, private: view.View, is_obsolete: Callable[[], bool] | None
    ) -> dict[str, Any]:
        """Runs the command in the draft's view, and returns the fields that this adds to the report."""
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
        return {"exit_code": code, "other_copies": imports.other_copies}


def _report(session: Session, draft: Draft, baseline: Record | None) -> TrialReport:
    targets = {name: DraftedTarget([], [], []) for name in draft.plan.names()}
    for name, checked in draft.built.items():
        evidence = checked.evidence
        shortcuts = [unit.source for unit in evidence.compiles if unit.method == "draft"]
        targets[name] = DraftedTarget(evidence.sources("compiled"), evidence.sources("cached"), shortcuts)
    changes = say_kernels(session, draft.plan, draft.targets(), baseline)
    return TrialReport(
        against=baseline.id if baseline else None,
        up_to_date=draft.is_pinned,
        targets=targets,
        package_files=sorted(draft.package_files),
        kernels=kernels.as_changed(kernels.rows_of(changes)),
    )


class TrialWatcher(Watcher[TrialReport]):
    """`try --watch`: a draft for every save, and the headers for the next one while it waits."""

    def __init__(self, trials: Trials, events: Events) -> None:
        super().__init__(trials.request, events)
        self._trials = trials
        # What the last draft that went well was made from.
        self._last_tried: object = None
        # The sources whose headers are known to be ready.
        self._prepared: set[str] = set()

    def work(self, events: Events) -> TrialReport:
        try:
            report = self._trials.run(events, self, self.has_edit)
        finally:
            # An edit may have given a source other libraries.
            self._prepared -= {event.fields.get("source") for event in events.history}
        self._last_tried = self._inputs()
        return report

    def is_done_already(self, *, idle: bool) -> bool:
        if self._last_tried != self._inputs():
            self._last_tried = None  # This round may be cancelled.
        return self._last_tried is not None

    def use_idle_time(self) -> bool:
        if self.plan and self.project.config.accelerate != "off":
            names, events, saved = self.plan.names(), self.shown.fresh(), self.saves.pending
            self._prepared |= watch.precompile_while_idle(self.request, names, self._prepared, events, saved)
        return False

    def _inputs(self) -> object:
        return self.input_digests(), self.project.config

"""`try --watch`: a draft for every save, and the work that is done between saves."""

from collections.abc import Sequence

from buildkit.backends.api import Timeline
from buildkit.base.events import Events
from buildkit.model.draft import TrialReport
from buildkit.project.resolve import Request
from buildkit.rebuild import pipeline, watch
from buildkit.rebuild.options import Hooks, Rebuilding, RebuildOptions
from buildkit.rebuild.watch import Watcher
from buildkit.session import exclusive
from buildkit.tune.trial import Trials


def compile_ahead(request: Request, targets: Sequence[str], events: Events) -> None:
    """Makes a build's own objects, so that the next `rebuild` has little to do. It gives way to any command."""
    with exclusive(request, Events(), patient=True) as session:
        pipeline.compile_ahead(
            Rebuilding(session, RebuildOptions(targets, install=False), Hooks(), Timeline(), None)
        )
    events.say("watch", "the objects for a rebuild are ready")


class _Saved(Exception):
    """Ends work in idle time."""


class TrialWatcher(Watcher[TrialReport]):
    """Tries every save. While idle, it readies workers and headers for the next, and makes the real objects."""

    def __init__(self, trials: Trials, events: Events) -> None:
        super().__init__(trials.request, events)
        self._trials = trials
        # What the last draft that went well was made from.
        self._last_tried: object = None
        # The sources whose headers are known to be ready.
        self._prepared: set[str] = set()
        self._has_objects_to_make = False

    def work(self, events: Events) -> TrialReport:
        self._has_objects_to_make = False
        try:
            report = self._trials.run(events, self, self.has_edit)
        finally:
            # An edit may have given a source other libraries.
            self._prepared -= {event.fields.get("source") for event in events.history}
        self._last_tried = self._inputs()
        self._has_objects_to_make = any(target.shortcuts for target in report.targets.values())
        return report

    def is_done_already(self, *, idle: bool) -> bool:
        if self._last_tried != self._inputs():
            self._last_tried = None  # This round may be cancelled.
        return self._last_tried is not None

    def use_idle_time(self) -> bool:
        try:
            needed = self._trials.get_ready(self._give_way)
        except _Saved:
            return False
        if self.plan and self.project.config.accelerate != "off":
            names, events, saved = self.plan.names(), self.shown.fresh(), self.saves.pending
            self._prepared |= watch.precompile_while_idle(
                self.request, names, self._prepared, needed, events, saved
            )
            if self._has_objects_to_make and self.run_while_idle("try"):
                self._has_objects_to_make = False
        return False

    def _give_way(self) -> None:
        if self.saves.pending():
            raise _Saved

    def _inputs(self) -> object:
        return self.input_digests(), self.project.config

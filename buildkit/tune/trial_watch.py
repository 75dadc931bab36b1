"""`try --watch`: a draft for every save, and the headers for the next one while it waits."""

from collections.abc import Callable

from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.model.draft import TrialReport
from buildkit.model.project import Project
from buildkit.rebuild import background
from buildkit.rebuild.watch import Watcher
from buildkit.tune.trial import Trials


class TrialWatcher(Watcher[TrialReport]):
    def __init__(
        self,
        trials: Trials,
        project: Project,
        events: Events,
        on_result: Callable[[TrialReport | BuildkitError], None],
    ) -> None:
        super().__init__(project, events, on_result)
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
            request, names = self._trials.request, self.plan.names()
            self._prepared |= background.precompile(
                request, names, self._prepared, self.shown.fresh(), self.saves.pending
            )
        return False

    def _inputs(self) -> object:
        return self.essence(), self.project.config

"""`watch`: a rebuild for every save, and a plain compile to confirm it while it waits."""

import os
import sys
from collections.abc import Callable

import msgspec

from buildkit.base import process
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.project.resolve import Request
from buildkit.rebuild import background
from buildkit.rebuild.options import RebuildOptions
from buildkit.rebuild.pipeline import rebuild
from buildkit.rebuild.report import RebuildReport
from buildkit.rebuild.watch import Watcher
from buildkit.session import Session


class RebuildWatcher(Watcher[RebuildReport]):
    def __init__(
        self,
        request: Request,
        options: RebuildOptions,
        command: str | None,
        events: Events,
        on_result: Callable[[RebuildReport | BuildkitError], None],
    ) -> None:
        """`command` is run by a shell after each good install."""
        super().__init__(Session.open(request, events).project, events, on_result)
        self._request, self._options, self._command = request, options, command

    def work(self, events: Events) -> RebuildReport:
        return rebuild(self._request, self._options, events, hooks=self)

    def is_done_already(self, *, idle: bool) -> bool:
        return idle

    def use_idle_time(self) -> bool:
        """Confirms the build. The next round replaces one that differs."""
        if self.failed is not None or self.plan is None:
            return False
        return background.confirm(self._request, self.plan.names(), self.shown.fresh(), self.saves.pending)

    def report(self, result: RebuildReport | BuildkitError) -> None:
        is_first = not self.saved
        if self._command and isinstance(result, RebuildReport) and (is_first or _is_news(result)):
            result = msgspec.structs.replace(result, exit_code=self._execute(self._command, result.build))
        super().report(result)

    def _execute(self, command: str, build: int) -> int:
        env = {**os.environ, "BUILDKIT_BUILD": str(build)}
        # Its output goes to standard error, where it cannot break --json.
        with (
            process.supervised(),
            process.started(["sh", "-c", command], env=env, stdout=sys.stderr, stderr=None) as child,
        ):
            if code := child.wait():
                self.shown.fresh().warn(f"`{command}` {process.describe_exit(code)}")
        # As a shell reports a signal.
        return code if code >= 0 else 128 - code


def _is_news(report: RebuildReport) -> bool:
    """A file that the command itself writes in the checkout must not set it off again."""
    return bool(report.installed_files or any(target.linked for target in report.targets.values()))

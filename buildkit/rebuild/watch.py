"""Rebuilds on every save, and cancels a compile that a save has made obsolete."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from buildkit.base import digests, files, process
from buildkit.base.errors import BuildkitError, from_os_error, some
from buildkit.base.events import Activity, Event, Events
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.project.resolve import Request
from buildkit.rebuild import background
from buildkit.rebuild.options import Hooks, RebuildOptions
from buildkit.rebuild.pipeline import rebuild
from buildkit.rebuild.plan import Plan
from buildkit.rebuild.report import RebuildReport
from buildkit.session import Session
from buildkit.source import selection
from buildkit.source.overlay import Overlay
from buildkit.source.saves import Saves

_CMAKE_SUFFIXES = (".cmake", "CMakeLists.txt")
_UNIT_SUFFIXES = (".cu", ".hip", ".c", ".cc", ".cpp", ".cxx", ".mlu")


class _NothingNew(BaseException):
    """The saves changed nothing that a build reads."""


class _Obsolete(BaseException):
    """Raised in the main thread, as Ctrl-C is, so that the same code ends the compilers."""


class Watcher(Hooks):
    def __init__(self, request: Request, project: Project, options: RebuildOptions, events: Events) -> None:
        self._request, self._options, self._shown = request, options, events
        self._project = project
        self._plan: Plan | None = None
        self._failed: dict[str, str] | None = None
        self._read_by_failures: set[str] = set()
        self._saved: set[str] = set()
        self._cancellable = False
        self._choices: set[str] = set()

    def run(
        self, on_result: Callable[[RebuildReport | BuildkitError], None], command: str | None, *, poll: bool
    ) -> NoReturn:
        signal.signal(signal.SIGUSR1, self._cancel)
        here = os.getcwd()
        with Saves(self._project.checkout, self._matters, self._shown, poll=poll) as self._saves:
            while True:
                first = not self._saved
                result = self._round(here)
                if result is not None:
                    on_result(result)
                    if command and isinstance(result, RebuildReport) and (first or _is_news(result)):
                        self._execute(command, result.build)
                    self._shown.fresh().say("watch", "waiting for a save")
                if self._finds_difference():
                    continue
                self._saved = self._saves.wait()
                # At once: on a slow disk, the scan that follows takes seconds.
                if sources := self._saved_sources():
                    self._shown.fresh().say("saved", some(sources))

    def planned(self, session: Session, plan: Plan, *, idle: bool) -> None:
        self._project, self._plan = session.project, plan
        root = f"{self._project.checkout}/"
        watched = {
            root + path: signature for path, signature in plan.scan.signatures.items() if self._is_read(path)
        }
        others = [*plan.scan.folders, str(self._project.config_file or f"{root}buildkit.toml")]
        self._saves.expect(watched | {path: session.digests.seen.signatures.get(path) for path in others})
        # A failure is tried again for a save, but not for a swap file or a log that came or went.
        saved_source = bool(self._saved_sources())
        if self._saved and (
            (idle and self._failed is None) or (self._failed == self._essence() and not saved_source)
        ):
            raise _NothingNew

    def failed(self, read: set[str]) -> None:
        """No stored build lists what a failed one read, and the fix may be in any of it."""
        assert self._plan
        new = (
            read | set(Overlay(self._project.work).accessed(self._plan.snapshot.files))
        ) - self._read_by_failures
        self._read_by_failures |= new
        signatures = self._plan.scan.signatures
        self._saves.expect_too({f"{self._project.checkout}/{path}": signatures.get(path) for path in new})

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        self._cancellable = True
        try:
            yield
        finally:
            self._cancellable = False

    def _round(self, here: str) -> RebuildReport | BuildkitError | None:
        try:
            # The folder may have been replaced by another of its name.
            os.chdir(here)
            report = rebuild(
                self._request, self._options, Events(self._on_event, self._on_progress), hooks=self
            )
        except _NothingNew:
            return None
        except _Obsolete:
            self._shown.fresh().say("cancel", "a save has made the running compile obsolete: starting over")
            return None
        except (BuildkitError, OSError) as error:
            self._failed = self._essence()
            return from_os_error(error) if isinstance(error, OSError) else error
        self._failed = None
        return report

    def _finds_difference(self) -> bool:
        """Uses the time until the next save to confirm the build. The next round replaces one that differs."""
        if self._failed is not None or self._plan is None or self._saves.pending():
            return False
        return background.confirm(self._request, self._plan.names(), self._shown.fresh(), self._saves.pending)

    def _execute(self, command: str, build: int) -> None:
        env = {**os.environ, "BUILDKIT_BUILD": str(build)}
        # Its output goes to standard error, where it cannot break --json.
        with (
            process.supervised(),
            process.started(["sh", "-c", command], env=env, stdout=sys.stderr, stderr=None) as child,
        ):
            if code := child.wait():
                self._shown.fresh().warn(f"`{command}` {process.describe_exit(code)}")

    def _matters(self, path: str, kind: str) -> bool:
        project = self._project
        name = files.relative_to(path, project.checkout)
        if name is None:
            return True
        parts = name.split("/")
        folders = ["/".join(parts[:depth]) for depth in range(1, len(parts) + (kind == "folder"))]
        if self._was_read(name):
            return True
        if any(map(selection.is_skipped_folder, folders)) or f"{path}/".startswith(f"{project.state_dir}/"):
            return False
        is_junk = selection.is_junk(name) or name.endswith(".so")
        return not is_junk and (kind != "content" or self._is_read(name))

    def _is_read(self, name: str) -> bool:
        """Whether a change in this file's content may matter to a build."""
        return (
            self._was_read(name)
            or self._project.path_from_checkout(name) is not None
            or name.endswith((*SOURCE_SUFFIXES, ".py", ".pyx", ".pxd", ".pxi", ".in", ".toml", ".cfg"))
        )

    def _was_read(self, name: str) -> bool:
        return name in self._read_by_failures or bool(
            self._plan and name in self._plan.fingerprints.consulted
        )

    def _saved_sources(self) -> list[str]:
        names = (path.removeprefix(f"{self._project.checkout}/") for path in self._saved)
        return sorted(filter(self._is_read, names))

    def _essence(self) -> dict[str, str]:
        sources = self._plan.snapshot.files if self._plan else {}
        return {path: entry.digest for path, entry in sources.items() if self._is_read(path)}

    def _on_event(self, event: Event) -> None:
        if event.label == "using":
            if event.text in self._choices:
                return
            self._choices.add(event.text)
        self._shown.pass_on(event)

    def _on_progress(self, tasks: list[Activity]) -> None:
        self._shown.progress(tasks)
        if self._cancellable and tasks and any(self._outdates(path, tasks) for path in self._saves.pending()):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _outdates(self, path: str, running: list[Activity]) -> bool:
        assert self._plan
        name = path.removeprefix(f"{self._project.checkout}/")
        entry = self._plan.snapshot.files.get(name)
        with contextlib.suppress(OSError):
            if entry is None or digests.of_file(path) == entry.digest:
                return False
        if name.endswith(_CMAKE_SUFFIXES):
            return True
        for task in running:
            read = self._plan.planner.reads(self._plan.asked, task.name)
            # Before its first compile, a source may include any header.
            may_read = name.endswith(SOURCE_SUFFIXES) and not name.endswith(_UNIT_SUFFIXES)
            if name == task.name or (may_read if read is None else name in read):
                return True
        return False

    def _cancel(self, *_: object) -> None:
        if self._cancellable:
            self._cancellable = False
            raise _Obsolete


def _is_news(report: RebuildReport) -> bool:
    """A file that the command itself writes in the checkout must not set it off again."""
    return bool(report.installed_files or any(target.linked for target in report.targets.values()))

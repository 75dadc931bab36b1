"""The loop of `watch` and `try --watch`. A save starts a round, and cancels a compile that it makes obsolete."""

import abc
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Generic, NoReturn, TypeVar

from buildkit.base import digests, files
from buildkit.base.errors import BuildkitError, from_os_error, some
from buildkit.base.events import Activity, Event, Events
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.rebuild.options import Hooks
from buildkit.rebuild.plan import Plan
from buildkit.session import Session
from buildkit.source import selection
from buildkit.source.overlay import Overlay
from buildkit.source.saves import Saves

Report = TypeVar("Report")

_CMAKE_SUFFIXES = (".cmake", "CMakeLists.txt")
_UNIT_SUFFIXES = (".cu", ".hip", ".c", ".cc", ".cpp", ".cxx", ".mlu")


class _NothingNew(BaseException):
    """The saves changed nothing that a build reads."""


class _Obsolete(BaseException):
    """Raised in the main thread, as Ctrl-C is, so that the same code ends the compilers."""


class Watcher(Hooks, abc.ABC, Generic[Report]):
    def __init__(
        self, project: Project, events: Events, on_result: Callable[[Report | BuildkitError], None]
    ) -> None:
        self.project, self.shown, self.on_result = project, events, on_result
        self.plan: Plan | None = None
        # The essence of the last round, if that failed.
        self.failed: dict[str, str] | None = None
        self.saved: set[str] = set()
        self._read_unrecorded: set[str] = set()
        self._cancellable = False
        self._choices: set[str] = set()

    @abc.abstractmethod
    def work(self, events: Events) -> Report:
        """One round, with this watcher for its hooks."""

    @abc.abstractmethod
    def is_done_already(self, *, idle: bool) -> bool:
        """Whether the round that has just been planned would only repeat the last one, which went well."""

    @abc.abstractmethod
    def use_idle_time(self) -> bool:
        """Works until something is saved. Returns whether that calls for another round at once."""

    def report(self, result: Report | BuildkitError) -> None:
        self.on_result(result)

    def run(self, *, poll: bool) -> NoReturn:
        signal.signal(signal.SIGUSR1, self._cancel)
        here = os.getcwd()
        with Saves(self.project.checkout, self._matters, self.shown, poll=poll) as self.saves:
            while True:
                result = self._round(here)
                if result is not None:
                    self.report(result)
                    self.shown.fresh().say("watch", "waiting for a save")
                if not self.saves.pending() and self.use_idle_time():
                    continue
                self.saved = self.saves.wait()
                # At once: on a slow disk, the scan that follows takes seconds.
                if sources := self._saved_sources():
                    self.shown.fresh().say("saved", some(sources))

    def has_edit(self) -> bool:
        """Whether a file that the round read has been given another content since."""
        names = (path.removeprefix(f"{self.project.checkout}/") for path in self.saves.pending())
        return any(self._is_read(name) and self._has_changed(name) for name in names)

    def planned(self, session: Session, plan: Plan, *, idle: bool) -> None:
        self.project, self.plan = session.project, plan
        root = f"{self.project.checkout}/"
        watched = {
            root + path: signature for path, signature in plan.scan.signatures.items() if self._is_read(path)
        }
        others = [*plan.scan.folders, str(self.project.config_file or f"{root}buildkit.toml")]
        self.saves.expect(watched | {path: session.digests.seen.signatures.get(path) for path in others})
        # A failure is tried again for a save, but not for a swap file or a log that came or went.
        if self.failed is None:
            is_repeat = self.is_done_already(idle=idle)
        else:
            is_repeat = self.failed == self.essence() and not self._saved_sources()
        if self.saved and is_repeat:
            raise _NothingNew

    def read_unrecorded(self, read: set[str]) -> None:
        assert self.plan
        new = (
            read | set(Overlay(self.project.work).accessed(self.plan.snapshot.files))
        ) - self._read_unrecorded
        self._read_unrecorded |= new
        signatures = self.plan.scan.signatures
        self.saves.expect_too({f"{self.project.checkout}/{path}": signatures.get(path) for path in new})

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        self._cancellable = True
        try:
            yield
        finally:
            self._cancellable = False

    def _round(self, here: str) -> Report | BuildkitError | None:
        try:
            # The folder may have been replaced by another of its name.
            os.chdir(here)
            report = self.work(Events(self._on_event, self._on_progress))
        except _NothingNew:
            return None
        except _Obsolete:
            self.shown.fresh().say("cancel", "a save has made the running compile obsolete: starting over")
            return None
        except (BuildkitError, OSError) as error:
            self.failed = self.essence()
            return from_os_error(error) if isinstance(error, OSError) else error
        self.failed = None
        return report

    def _matters(self, path: str, kind: str) -> bool:
        project = self.project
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
            or self.project.path_from_checkout(name) is not None
            or name.endswith((*SOURCE_SUFFIXES, ".py", ".pyx", ".pxd", ".pxi", ".in", ".toml", ".cfg"))
        )

    def _was_read(self, name: str) -> bool:
        return name in self._read_unrecorded or bool(self.plan and name in self.plan.fingerprints.consulted)

    def _saved_sources(self) -> list[str]:
        names = (path.removeprefix(f"{self.project.checkout}/") for path in self.saved)
        return sorted(filter(self._is_read, names))

    def essence(self) -> dict[str, str]:
        sources = self.plan.snapshot.files if self.plan else {}
        return {path: entry.digest for path, entry in sources.items() if self._is_read(path)}

    def _on_event(self, event: Event) -> None:
        if event.label == "using":
            if event.text in self._choices:
                return
            self._choices.add(event.text)
        self.shown.pass_on(event)

    def _on_progress(self, tasks: list[Activity]) -> None:
        self.shown.progress(tasks)
        if self._cancellable and tasks and any(self._outdates(path, tasks) for path in self.saves.pending()):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _outdates(self, path: str, running: list[Activity]) -> bool:
        assert self.plan
        name = path.removeprefix(f"{self.project.checkout}/")
        if not self._has_changed(name):
            return False
        if name.endswith(_CMAKE_SUFFIXES):
            return True
        for task in running:
            read = self.plan.planner.reads(self.plan.asked, task.name)
            # Before its first compile, a source may include any header.
            may_read = name.endswith(SOURCE_SUFFIXES) and not name.endswith(_UNIT_SUFFIXES)
            if name == task.name or (may_read if read is None else name in read):
                return True
        return False

    def _has_changed(self, name: str) -> bool:
        assert self.plan
        entry = self.plan.snapshot.files.get(name)
        with contextlib.suppress(OSError):
            return entry is not None and digests.of_file(self.project.checkout / name) != entry.digest
        return entry is not None

    def _cancel(self, *_: object) -> None:
        if self._cancellable:
            self._cancellable = False
            raise _Obsolete

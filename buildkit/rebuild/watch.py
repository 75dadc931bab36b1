"""The loop of `watch` and `try --watch`. A save starts a round, and cancels a compile that it makes obsolete."""

import abc
import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, NoReturn, TypeVar

from msgspec.structs import replace

from buildkit.backends.api import BuildContext
from buildkit.backends.choose import backend_for
from buildkit.base import digests, files, process
from buildkit.base.errors import BuildkitError, from_os_error, some
from buildkit.base.events import Activity, Event, Events
from buildkit.model.draft import Instances
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.project.config import as_words
from buildkit.project.resolve import Request
from buildkit.rebuild.options import Hooks, RebuildOptions
from buildkit.rebuild.pipeline import rebuild
from buildkit.rebuild.plan import Plan
from buildkit.rebuild.report import RebuildReport
from buildkit.session import Session, exclusive, is_awaited
from buildkit.source import scan
from buildkit.source.overlay import Overlay
from buildkit.source.saves import Saves

Report = TypeVar("Report")

_CMAKE_SUFFIXES = (".cmake", "CMakeLists.txt")
_UNIT_SUFFIXES = (".cu", ".hip", ".c", ".cc", ".cpp", ".cxx", ".mlu")
_GAVE_WAY = "gave way; what is confirmed so far is kept"
_POLL_S = 0.02
# For a confirmation that gives way to end its compilers and remove their files.
_GRACE_S = 5.0
# Not -m, which would put the checkout on the import path. The command unblocks SIGTERM once it can end quietly.
_START = """
import os, signal, sys
os.nice(19)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
sys.path[:] = {!r}
from buildkit.cli import main
main()
"""


class _NothingNew(BaseException):
    """The saves changed nothing that a build reads."""


class _Obsolete(BaseException):
    """Raised in the main thread, as Ctrl-C is, so that the same code ends the compilers."""


class Watcher(Hooks, abc.ABC, Generic[Report]):
    def __init__(self, request: Request, events: Events) -> None:
        self.request, self.shown = request, events
        self.project = Session.open(request, events).project
        self.plan: Plan | None = None
        # The inputs of the last round, if that failed.
        self.failed: dict[str, str] | None = None
        self.saved: set[str] = set()
        # Those of its inputs that were saved while it ran. It may have read them as they are now.
        self._saved_meanwhile: set[str] = set()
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

    def follow_up(self, report: Report) -> Report:
        """Does what follows a round that went well, and returns the report to show."""
        return report

    def run(self, show: Callable[[Report | BuildkitError], None], *, poll: bool) -> NoReturn:
        signal.signal(signal.SIGUSR1, self._cancel)
        here = os.getcwd()
        with Saves(self.project.checkout, self._matters, self.shown, poll=poll) as self.saves:
            while True:
                result = self._round(here)
                if result is not None:
                    show(result)
                    self.shown.fresh().say("watch", "waiting for a save")
                if not self.saves.pending() and self.use_idle_time():
                    continue
                self.saved = self.saves.wait()
                # At once: on a slow disk, the scan that follows takes seconds.
                known = self.plan.snapshot.files if self.plan else {}
                sources = self._saved_sources()
                # Not the temporary file by which an editor saves.
                if sources := [
                    each for each in sources if each in known or (self.project.checkout / each).exists()
                ]:
                    self.shown.fresh().say("saved", some(sources))

    def has_edit(self) -> bool:
        """Whether a file that the round read has been given another content since."""
        pending = self._names(self.saves.pending())
        return any(self._is_read(name) and self._has_changed(name) for name in pending)

    def give_up_if_obsolete(self) -> None:
        if self.has_edit():
            raise _Obsolete

    def run_while_idle(self, name: str, on_giving_way: Callable[[], None] = lambda: None) -> bool:
        """Runs a command's `--background` work at the lowest priority. Returns whether it ended before a save."""
        assert self.plan
        request, saved = self.request, self.saves.pending
        config = [f"--config={request.config_file}"] if request.config_file else []
        command = [sys.executable, "-c", _START.format(sys.path), *config, name, "--background"]
        command += [*as_words(request.flags), *self.plan.names()]
        while not saved():
            if is_awaited(self.project):
                time.sleep(_POLL_S)
            elif _run(command, functools.partial(_must_give_way, self.project, saved)):
                return True
            else:
                on_giving_way()
        return False

    def planned(self, session: Session, plan: Plan, *, idle: bool) -> None:
        self.project, self.plan = session.project, plan
        root, signatures = f"{self.project.checkout}/", plan.scan.signatures
        watched = {root + path: signatures[path] for path in signatures if self._is_read(path)}
        others = [*plan.scan.folders, str(self.project.config_file or f"{root}buildkit.toml")]
        self.saves.expect(watched | {path: session.digests.seen.signatures.get(path) for path in others})
        # A failure is tried again for a later save, but not for a swap file or a log that came or went.
        if self.failed is None:
            is_repeat = self.is_done_already(idle=idle)
        else:
            is_asked_for = set(self._saved_sources()) - self._saved_meanwhile
            is_repeat = self.failed == self.input_digests() and not is_asked_for
            self._saved_meanwhile = set()
        if self.saved and is_repeat:
            raise _NothingNew

    def read_unrecorded(self, read: set[str]) -> None:
        assert self.plan
        accessed = Overlay(self.project.work).accessed(self.plan.snapshot.files)
        new = {*read, *accessed} - self._read_unrecorded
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
        last_plan = self.plan
        try:
            # The folder may have been replaced by another of its name.
            os.chdir(here)
            report = self.work(Events(self._on_event, self._on_progress))
        except _NothingNew:
            return None
        except _Obsolete:
            self.shown.fresh().say("cancel", "a save has made the running work obsolete: starting over")
            return None
        except (BuildkitError, OSError) as error:
            self.failed = self.input_digests()
            pending = self._names(self.saves.pending()) if self.plan is not last_plan else []
            self._saved_meanwhile = self.failed.keys() & pending
            return from_os_error(error) if isinstance(error, OSError) else error
        self.failed = None
        return self.follow_up(report)

    def _matters(self, path: str, kind: str) -> bool:
        project = self.project
        name = files.relative_to(path, project.checkout)
        if name is None or self._was_read(name):
            return True
        parts = name.split("/")
        folders = ["/".join(parts[:depth]) for depth in range(1, len(parts) + (kind == "folder"))]
        if any(map(scan.is_skipped_folder, folders)) or f"{path}/".startswith(f"{project.state_dir}/"):
            return False
        is_junk = scan.is_junk(name) or name.endswith(".so")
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
        return sorted(filter(self._is_read, self._names(self.saved)))

    def _names(self, paths: Iterable[str]) -> list[str]:
        return [path.removeprefix(f"{self.project.checkout}/") for path in paths]

    def input_digests(self) -> dict[str, str]:
        """The digests of the files that may matter to a build."""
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
        pending = self._names(self.saves.pending()) if self._cancellable and tasks else []
        if any(self._outdates(name, tasks) for name in pending):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _outdates(self, name: str, running: list[Activity]) -> bool:
        assert self.plan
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


class RebuildWatcher(Watcher[RebuildReport]):
    """`watch`: a rebuild for every save, then the shell `command` if it went well, and a confirmation while idle."""

    def __init__(
        self, request: Request, options: RebuildOptions, command: str | None, events: Events
    ) -> None:
        super().__init__(request, events)
        self._options, self._command = options, command

    def work(self, events: Events) -> RebuildReport:
        return rebuild(self.request, self._options, events, hooks=self)

    def is_done_already(self, *, idle: bool) -> bool:
        return idle

    def use_idle_time(self) -> bool:
        """Confirms the pinned build until something is saved. The next round replaces one that differs."""
        if self.failed is not None or self.plan is None:
            return False
        request, names = self.request, self.plan.names()
        with contextlib.suppress(BuildkitError, OSError):
            session = Session.open(request, Events())
            pinned = session.pinned()
            stored = pinned.targets if pinned else {}
            targets = [each for name, each in stored.items() if name in (names or stored)]
            if not (unchecked := session.confirmations.unchecked(targets)):
                return False
            self.run_while_idle("audit", lambda: self.shown.fresh().say("confirm", _GAVE_WAY))
            return any(map(Session.open(request, Events()).confirmations.difference, unchecked))
        # The next rebuild meets the same error, and reports it.
        return False

    def follow_up(self, report: RebuildReport) -> RebuildReport:
        # A file that the command itself writes in the checkout must not set it off again.
        is_news = report.installed_files or any(target.linked for target in report.targets.values())
        if not self._command or (self.saved and not is_news):
            return report
        env = {**os.environ, "BUILDKIT_BUILD": str(report.build)}
        # Its output goes to standard error, where it cannot break --json.
        shell = process.started(["sh", "-c", self._command], env=env, stdout=sys.stderr, stderr=None)
        with process.supervised(), shell as child:
            if code := child.wait():
                self.shown.fresh().warn(f"`{self._command}` {process.describe_exit(code)}")
        # As a shell reports a signal.
        return replace(report, exit_code=code if code >= 0 else 128 - code)


def precompile_while_idle(
    request: Request,
    names: list[str],
    but: Collection[str],
    instances: Instances | None,
    events: Events,
    saved: Callable[[], object],
) -> set[str]:
    """Makes the headers for drafts of these targets, until something is `saved`. Returns the sources that are done."""
    done: set[str] = set()
    # The next draft meets the same error, and reports it.
    with contextlib.suppress(BuildkitError, OSError):
        has_given_way = True
        while has_given_way and not saved():
            with exclusive(request, Events(), patient=True) as session:
                project, before, bare = session.project, len(done), session.bare_fingerprints()
                context = BuildContext(
                    project, bare, session.digests, Events(), draft=True, instances=instances
                )
                must_stop = functools.partial(_must_give_way, project, saved)
                done.update(backend_for(context).precompile(names, {*but, *done}, must_stop))
                has_given_way = must_stop()
            if len(done) > before and not has_given_way:
                events.say("watch", "the headers for drafts are ready")
            while is_awaited(project) and not saved():
                time.sleep(_POLL_S)
    return done


def _must_give_way(project: Project, saved: Callable[[], object]) -> bool:
    """Whether work in idle time must stop, for a save or for another command."""
    return bool(saved()) or is_awaited(project)


def _run(command: list[str], must_give_way: Callable[[], object]) -> bool:
    """Runs a command that says for itself what it finds. Returns whether it ran to its end."""
    starting = process.started(command, stdout=subprocess.DEVNULL, stderr=None, grace=_GRACE_S)
    with process.supervised(), starting as child:
        while child.poll() is None:
            if must_give_way():
                return False
            time.sleep(_POLL_S)
    return True

"""Where builds A and B run during a replay. A worker holds each as a *side*: "a", its "twin" or "b"."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from buildkit.base import digests
from buildkit.base.errors import UsageError
from buildkit.model.replay import Call
from buildkit.session import Session
from buildkit.tune import reach
from buildkit.tune.python_reach import PythonReach, Usage
from buildkit.tune.reach import Ran, Reach
from buildkit.tune.subject import Subject
from buildkit.tune.tracing import Breakpoints, Tracer
from buildkit.tune.view_worker import ViewWorker
from buildkit.tune.worker import ReplayWorker, Stopped, Unshareable


class NotInA(Stopped):
    """A's version of a function cannot be imported."""


class StoppedInB(Stopped):
    """B has failed on being imported or called repeatedly, which A bore."""


@dataclass
class Edit:
    """What two builds differ in, as far as that is known yet."""

    session: Session
    a: Subject
    b: Subject
    reach: Reach = field(default_factory=Reach)
    # Sees which changed host functions run, if there are any.
    tracer: Tracer | None = None
    # Whether calls of functions are among those to replay. Only they run the package's files.
    has_functions: bool = False
    # Once both have a view, if the package's files differ.
    python: PythonReach | None = None
    warnings: dict[str, None] = field(default_factory=dict)

    @property
    def is_in_a_library(self) -> bool:
        return any(self.a.digests.get(path) != self.b.digests[path] for path in self.b.libraries)

    def warn(self, text: str) -> None:
        self.warnings[text] = None
        self.session.events.warn(text)


class Sides(abc.ABC):
    is_shared = False

    def __init__(self, edit: Edit, a: ReplayWorker, b: ReplayWorker) -> None:
        self._edit, self.a, self.b = edit, a, b
        self._breakpoints: dict[tuple[Path, ...], Breakpoints] = {}

    @abc.abstractmethod
    def load(self) -> None:
        """Starts the workers and gives them the builds, as far as that is still to do."""

    @abc.abstractmethod
    def _version(self, subject: Subject) -> object:
        """What a worker must have loaded for it, besides its libraries."""

    def side(self, name: str) -> str:
        """What the workers call a side. One that is kept from an earlier replay may have it loaded already."""
        subject, tracer = self._subject(name), self._edit.tracer
        # B is loaded anew for other breakpoints, to see which of them it runs into as it loads.
        breakpoints = str(tracer.hits) if name == "b" and tracer else None
        version = digests.of_values(subject.digests, self._version(subject), breakpoints)
        return f"{name if self.is_shared or name == 'b' else 'a'} {version}"

    def place(self, call: Call, data: Path, *, keep: bool) -> None:
        """Has the workers make the call's tensors. They may `keep` them for the next replay."""
        self.load()
        for worker in dict.fromkeys([self.a, self.b]):
            _place(worker, call, data, keep=keep)

    @contextlib.contextmanager
    def traced(self, name: str, ran: Ran) -> Iterator[None]:
        """Adds to `ran` the changed functions of this side that run in the block, even if it fails."""
        tracer, worker = self._edit.tracer, self.b if name == "b" else self.a
        if not tracer:
            yield
            return
        breakpoints = self._breakpoints_of(worker, name)
        # Now, as a worker that dies takes its folder along.
        libraries = {path: copy.resolve() for path, copy in breakpoints.copies.items()}
        worker.ask("trace_to", tracer=str(tracer.library), path=str(tracer.hits))
        worker.ask("put", changes=breakpoints.changes(are_set=True))
        try:
            yield
        finally:
            ran |= tracer.take_hits(libraries)
            if worker.loaded:
                worker.ask("put", changes=breakpoints.changes(are_set=False))

    def _subject(self, name: str) -> Subject:
        return self._edit.b if name == "b" else self._edit.a

    def _set_breakpoints_in_files(self) -> None:
        if tracer := self._edit.tracer:
            self.b.ask("trace_to", tracer=str(tracer.library), path=str(tracer.hits))
            self._breakpoints_of(self.b, "b").set_in_files()

    def _note_loading(self) -> None:
        """Notes the changed functions that loading B has run, and takes its breakpoints out."""
        if tracer := self._edit.tracer:
            self.b.ask("put", changes=self._breakpoints_of(self.b, "b").changes(are_set=False))
            self._edit.reach.note_loading(tracer.take_hits(self.b.copies[self.side("b")]))

    def _breakpoints_of(self, worker: ReplayWorker, name: str) -> Breakpoints:
        copies = worker.copies[self.side(name)]
        key = tuple(copies.values())
        if key not in self._breakpoints:
            self._breakpoints[key] = Breakpoints(
                self._edit.reach.sites[name], self._subject(name).files, copies
            )
        return self._breakpoints[key]


def _place(worker: ReplayWorker, call: Call, data: Path, *, keep: bool) -> None:
    try:
        worker.ask("place", call=msgspec.to_builtins(call), folder=str(data), keep=keep)
    except Stopped as stop:
        if stop.is_for_memory:
            raise
        message = f"the tensors of a call of {call.op} cannot be made here: {stop.detail}"
        hint = "Replay it on the kind of device that it was recorded on."
        raise UsageError("no-device", message, hint) from None


class OpSides(Sides):
    """For torch ops: both builds in one process, or if they cannot share it, B in the `spare` one."""

    def __init__(self, edit: Edit, worker: ReplayWorker, spare: ReplayWorker) -> None:
        super().__init__(edit, worker, worker)
        self.is_shared, self._spare = True, spare
        # The libraries that have these are loaded.
        self.ops: set[str] = set()

    def load(self) -> None:
        if self.is_shared:
            try:
                for name in ("a", "twin", "b"):
                    self._load(name)
                return
            except Unshareable as reason:
                self.separate(str(reason))
        self.b.warm_up()
        self._load("a")
        self._load("b")

    def separate(self, reason: str) -> None:
        self._edit.warn(f"the builds run in a process each, which widens the margins: {reason}")
        self.is_shared, self.b = False, self._spare
        if self.a.loaded:
            self.a.close()

    def _version(self, subject: Subject) -> object:
        return subject.targets_with(self.ops)

    def _load(self, name: str) -> None:
        worker, side = self.b if name == "b" else self.a, self.side(name)
        is_new_b = name == "b" and side not in worker.loaded
        before: Callable[[], None] = self._set_breakpoints_in_files if is_new_b else lambda: None
        worker.load(
            self._edit.session, side, self._subject(name), self.ops, shared=self.is_shared, before=before
        )
        if is_new_b:
            self._note_loading()


class FunctionSides(Sides):
    """For other functions: each build in a process of its own, which imports the package from a view."""

    a: ViewWorker
    b: ViewWorker

    def __init__(self, edit: Edit, a: ViewWorker, b: ViewWorker, trusted: tuple[str, ...]) -> None:
        super().__init__(edit, a, b)
        self._trusted = trusted

    def load(self) -> None:
        edit = self._edit
        self.b.warm_up()
        self.a.enter(edit.session, self.side("a"), edit.a, edit.b)
        self.b.enter(edit.session, self.side("b"), edit.b, edit.a, self._set_breakpoints_in_files)
        if edit.python:  # A worker that has died has a new view.
            edit.python.roots = self.a.root, self.b.root
        elif edited := reach.edited_files(edit.a, edit.b):
            edit.python = PythonReach(
                self.a.root, self.b.root, list(map(edit.session.project.in_wheel, edited))
            )

    def place(self, call: Call, data: Path, *, keep: bool) -> None:
        super().place(call, data, keep=keep)
        self._import(self.a, "a", call)
        in_b = self._import(self.b, "b", call)
        self._note_loading()
        if self._edit.python:
            self._edit.python.note_import(in_b)

    def rehearse(self, call: Call, data: Path, *, keep: bool) -> None:
        """Has A alone import, compile and run what the call needs."""
        edit = self._edit
        self.a.enter(edit.session, self.side("a"), edit.a, edit.b)
        _place(self.a, call, data, keep=keep)
        self._import(self.a, "a", call)
        self.a.ask("call", side=self.side("a"))

    def _version(self, subject: Subject) -> object:
        return [subject.package, subject.package_digest]

    def _import(self, worker: ViewWorker, name: str, call: Call) -> Usage:
        edited = sorted(self._edit.python.edited) if name == "b" and self._edit.python else []
        log = str(self.a.folder / "compiles") if edited or name == "a" else ""
        try:
            facts = worker.ask(
                "import_function",
                call=msgspec.to_builtins(call),
                trusted=self._trusted,
                edited=edited,
                log=log,
            )
        except Stopped as stop:
            raise (StoppedInB if name == "b" else NotInA)(stop.detail, is_fatal=stop.is_fatal) from None
        worker.require_its_own(self._subject(name))
        worker.flushes[self.side(name)] = facts["flushes"]
        return Usage.of(facts)

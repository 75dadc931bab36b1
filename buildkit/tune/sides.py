"""Where builds A and B run during a replay. A worker holds each as a *side*: "a", its "twin" or "b"."""

import abc
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from buildkit.base import digests
from buildkit.model.project import Project
from buildkit.model.replay import Call, ReplayOptions
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.tune import differences
from buildkit.tune.kernel_index import KernelIndex
from buildkit.tune.python_reach import PythonReach, Usage
from buildkit.tune.reach import Ran, Reach
from buildkit.tune.renaming import Unshareable
from buildkit.tune.subject import Subject
from buildkit.tune.tracing import Breakpoints, Tracer
from buildkit.tune.view_worker import ViewWorker
from buildkit.tune.worker import ReplayWorker, Stopped
from buildkit.workers.channel import WorkerSetup
from buildkit.workers.supervisor import Facts


class NotInA(Stopped):
    """A's version of a function cannot be imported."""


class StoppedInB(Stopped):
    """B has failed on being imported or called repeatedly, which A bore."""


class Workbench:
    """The workers, and what is known of the builds: all that lasts from one replay to the next."""

    def __init__(self, project: Project, options: ReplayOptions, *, keeps_calls: bool) -> None:
        python, imports = project.python.executable, project.preset.device.imports
        service = WorkerSetup(python, project.service_env, imports, options.device, options.timeout)
        self.options, self.kernels = options, KernelIndex(Cache(str(project.work.cache)))
        # For ops. `second` is used only if the builds cannot share a process.
        self.first, self.second = (ReplayWorker(service, keeps_calls=keeps_calls) for _ in range(2))
        # For other functions.
        self.view_of_a, self.view_of_b = (ViewWorker(service, keeps_calls=keeps_calls) for _ in range(2))
        # Both by `Edit.key_in_a`. The profiler's names for what A launches in a call.
        self.launches: dict[str, list[str]] = {}
        # Why a call has ended A's worker. Trying it again would cost a start.
        self.fatal: dict[str, str] = {}

    def close(self) -> None:
        for worker in (self.first, self.second, self.view_of_a, self.view_of_b):
            worker.close()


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

    @functools.cached_property
    def files(self) -> list[str]:
        return sorted(differences.edited_files(self.a, self.b))

    @property
    def is_in_a_library(self) -> bool:
        return bool(differences.edited_libraries(self.a, self.b))

    def key_in_a(self, call: Call) -> str:
        return digests.of_values(self.a.digests, self.a.package, msgspec.to_builtins(call))

    def warn(self, text: str) -> None:
        self.warnings[text] = None
        self.session.events.warn(text)


class Sides(abc.ABC):
    """The workers of A and of B for one kind of call. If they are the same, it `is_shared`."""

    def __init__(self, bench: Workbench, edit: Edit, a: ReplayWorker, b: ReplayWorker) -> None:
        self.bench, self.edit, self.a, self.b = bench, edit, a, b
        self._breakpoints: dict[tuple[Path, ...], Breakpoints] = {}

    @property
    def is_shared(self) -> bool:
        return self.a is self.b

    @abc.abstractmethod
    def place(self, call: Call, data: Path) -> None:
        """Gives the workers their builds, as far as that is still to do, and has them make the call's tensors."""

    @abc.abstractmethod
    def _version(self, subject: Subject) -> object:
        """What a worker must have loaded for it, besides its libraries."""

    def side(self, name: str) -> str:
        """What the workers call a side. One that is kept from an earlier replay may have it loaded already."""
        subject, tracer = self._subject(name), self.edit.tracer
        # B is loaded anew for other breakpoints, to see which of them it runs into as it loads.
        breakpoints = str(tracer.hits) if name == "b" and tracer else None
        version = digests.of_values(subject.digests, self._version(subject), breakpoints)
        return f"{name if self.is_shared or name == 'b' else 'a'} {version}"

    def worker(self, name: str) -> ReplayWorker:
        return self.b if name == "b" else self.a

    def ask(self, name: str, do: str, **arguments: object) -> Facts:
        return self.worker(name).ask(do, side=self.side(name), **arguments)

    def launched_by_a(self, call: Call) -> list[str]:
        """The profiler's names for the kernels that A launches in the call, which has been placed."""
        key, known = self.edit.key_in_a(call), self.bench.launches
        if key not in known:
            known[key] = self.ask("a", "profile")["kernels"]
        return known[key]

    @contextlib.contextmanager
    def traced(self, name: str, ran: Ran) -> Iterator[None]:
        """Adds to `ran` the changed functions of this side that run in the block, even if it fails."""
        tracer, worker = self.edit.tracer, self.worker(name)
        if not tracer:
            yield
            return
        breakpoints = self._breakpoints_of(name)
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
        return self.edit.b if name == "b" else self.edit.a

    def _set_breakpoints_in_files(self) -> None:
        if tracer := self.edit.tracer:
            self.b.ask("trace_to", tracer=str(tracer.library), path=str(tracer.hits))
            self._breakpoints_of("b").set_in_files()

    def _note_loading(self) -> None:
        """Notes the changed functions that loading B has run, and takes its breakpoints out."""
        if tracer := self.edit.tracer:
            self.b.ask("put", changes=self._breakpoints_of("b").changes(are_set=False))
            self.edit.reach.note_loading(tracer.take_hits(self.b.copies[self.side("b")]))

    def _breakpoints_of(self, name: str) -> Breakpoints:
        copies = self.worker(name).copies[self.side(name)]
        key = tuple(copies.values())
        if key not in self._breakpoints:
            self._breakpoints[key] = Breakpoints(
                self.edit.reach.sites[name], self._subject(name).files, copies
            )
        return self._breakpoints[key]


class OpSides(Sides):
    """For torch ops: both builds in one process, or if they cannot share it, B in a second one."""

    def __init__(self, bench: Workbench, edit: Edit) -> None:
        super().__init__(bench, edit, bench.first, bench.first)
        # The libraries that have these are loaded.
        self.ops: set[str] = set()

    def place(self, call: Call, data: Path) -> None:
        self.load()
        self.a.place(call, data)
        if not self.is_shared:
            self.b.place(call, data)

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
        self.edit.warn(f"the builds run in a process each, which widens the margins: {reason}")
        self.b = self.bench.second
        if self.a.loaded:
            self.a.close()

    def _version(self, subject: Subject) -> object:
        return subject.targets_with(self.ops)

    def _load(self, name: str) -> None:
        worker, side, project = self.worker(name), self.side(name), self.edit.session.project
        is_new_b = name == "b" and side not in worker.loaded
        before = self._set_breakpoints_in_files if is_new_b else None
        worker.load(project, side, self._subject(name), self.ops, shared=self.is_shared, before=before)
        if is_new_b:
            self._note_loading()


class FunctionSides(Sides):
    """For other functions: each build in a process of its own, which imports the package from a view."""

    a: ViewWorker
    b: ViewWorker

    def __init__(self, bench: Workbench, edit: Edit) -> None:
        super().__init__(bench, edit, bench.view_of_a, bench.view_of_b)

    def place(self, call: Call, data: Path) -> None:
        edit = self.edit
        self.b.warm_up()
        self.a.enter(edit.session, self.side("a"), edit.a, edit.b)
        self.b.enter(edit.session, self.side("b"), edit.b, edit.a, self._set_breakpoints_in_files)
        if edit.python:  # A worker that has died has a new view.
            edit.python.roots = self.a.root, self.b.root
        elif edit.files:
            edited = list(map(edit.session.project.in_wheel, edit.files))
            edit.python = PythonReach(self.a.root, self.b.root, edited)
        self.a.place(call, data)
        self.b.place(call, data)
        self._import(self.a, "a", call)
        in_b = self._import(self.b, "b", call)
        self._note_loading()
        if edit.python:
            edit.python.note_import(in_b)

    def rehearse(self, call: Call, data: Path) -> None:
        """Has A alone import, compile and run what the call needs."""
        edit = self.edit
        self.a.enter(edit.session, self.side("a"), edit.a, edit.b)
        self.a.place(call, data)
        self._import(self.a, "a", call)
        self.ask("a", "call")

    def _version(self, subject: Subject) -> object:
        return [subject.package, subject.package_digest]

    def _import(self, worker: ViewWorker, name: str, call: Call) -> Usage:
        edited = sorted(self.edit.python.edited) if name == "b" and self.edit.python else []
        log = str(self.a.folder / "compiles") if edited or name == "a" else ""
        fields, trusted = msgspec.to_builtins(call), self.bench.options.ops
        try:
            facts = worker.ask("import_function", call=fields, trusted=trusted, edited=edited, log=log)
        except Stopped as stop:
            raise (StoppedInB if name == "b" else NotInA)(stop.detail, is_fatal=stop.is_fatal) from None
        worker.require_its_own(self._subject(name))
        worker.flushes[self.side(name)] = facts["flushes"]
        return Usage.of(facts)

"""Two builds in their workers: checks, times and profiles one call on both, whatever becomes of the workers."""

import contextlib
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from buildkit.base import digests
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.measure import noise
from buildkit.model.config import CheckConfig
from buildkit.model.replay import Call, CallResult, ReplayOptions
from buildkit.session import Session
from buildkit.tune import reach
from buildkit.tune.reach import KernelIndex, Ran, Reach
from buildkit.tune.subject import Subject
from buildkit.tune.tracing import Breakpoints, Tracer
from buildkit.tune.worker import ReplayWorker, Stopped, Unshareable

_BUSY_PERCENT = 20
_RUNS = 3
NOT_REACHED = "the edit does not reach it"
NOT_TELLING = "its data could not show a kernel wrong, as that of a warm-up"


class Workbench(NamedTuple):
    """What lasts from one replay to the next. `second` is used only if the builds cannot share a process."""

    first: ReplayWorker
    second: ReplayWorker
    kernels: KernelIndex
    options: ReplayOptions


class LeftOut(Exception):
    """Why a call says nothing about the edit. If it `ends_workers`, more calls of its op would cost as much."""

    def __init__(self, reason: str, *, ends_workers: bool = False) -> None:
        self.reason, self.ends_workers = reason, ends_workers


class Pair:
    def __init__(self, bench: Workbench, session: Session, a: Subject, b: Subject) -> None:
        self._bench, self._session, self.a, self.b = bench, session, a, b
        self.is_shared, self._ops = True, set[str]()
        self.warnings: dict[str, None] = {}
        self.reach = Reach()
        self._folder = tempfile.TemporaryDirectory(prefix="buildkit-trace-")
        self._tracer: Tracer | None = None
        self._breakpoints: dict[tuple[Path, ...], Breakpoints] = {}

    def close(self) -> None:
        self._folder.cleanup()

    def cook(self, spec: dict[str, Any], sizes: dict[str, Any], folder: Path) -> str:
        """Records the call of a catalogue's recipe. Returns why it could not be, if so."""
        self._ops.add(spec["operator"])
        try:
            self._workers()[0].ask("cook", spec=spec, side=self._side("a"), sizes=sizes, folder=str(folder))
        except Stopped as stop:
            return stop.detail
        return ""

    def prepare(self, ops: set[str]) -> None:
        """Finds what the edit has changed, and loads the libraries that have these ops."""
        self._ops, first = ops, self._bench.first
        self.reach = reach.find(
            self._session, self.a, self.b, self._bench.kernels, first.ask("name_card")["arch"]
        )
        if any(self.reach.sites.values()):
            try:
                self._tracer = Tracer(Path(self._folder.name), self._session.project.build_env)
            except BuildkitError:
                self.reach.cannot_follow(
                    "seeing which functions run takes a C compiler, and `cc` does not work here"
                )
        if first.ask("ask_load").get("utilization", 0) >= _BUSY_PERCENT:
            self.warn("the card is busy with other work, which widens the margins")
        self._workers()

    def warn(self, text: str) -> None:
        self.warnings[text] = None
        self._session.events.warn(text)

    def _side(self, name: str) -> str:
        """A worker that is kept has it loaded already."""
        subject = self.b if name == "b" else self.a
        targets = sorted(key for key, target in subject.targets.items() if self._ops & set(target.ops))
        # B is loaded anew for other breakpoints, to see which of them it runs into as it loads.
        version = digests.of_values(subject.digests, name == "b" and self._tracer and self._folder.name)
        return f"{name if self.is_shared or name == 'b' else 'a'} {version} {targets}"

    def _workers(self) -> tuple[ReplayWorker, ReplayWorker]:
        """Those that run A and B, started and loaded if need be."""
        first, second, session = self._bench.first, self._bench.second, self._session
        if self.is_shared:
            try:
                for name in ("a", "twin"):
                    first.load(session, self._side(name), self.a, self._ops, shared=True)
                self._load_b(first)
                return first, first
            except Unshareable as reason:
                self._apart(str(reason))
        second.warm_up()
        first.load(session, self._side("a"), self.a, self._ops, shared=False)
        self._load_b(second)
        return first, second

    def _load_b(self, worker: ReplayWorker) -> None:
        side, tracer = self._side("b"), self._tracer
        is_new = side not in worker.loaded

        def set_breakpoints(_: object) -> None:
            if tracer:
                worker.ask("trace_to", tracer=str(tracer.library), path=str(tracer.hits))
                self._breakpoints_of(worker, "b").set_in_files()

        worker.load(self._session, side, self.b, self._ops, shared=self.is_shared, before=set_breakpoints)
        if tracer and is_new:
            worker.ask("put", changes=self._breakpoints_of(worker, "b").changes(are_set=False))
            self.reach.note_loading(tracer.take_hits(worker.copies[side]))

    def _breakpoints_of(self, worker: ReplayWorker, name: str) -> Breakpoints:
        subject, copies = self.b if name == "b" else self.a, worker.copies[self._side(name)]
        key = tuple(copies.values())
        if key not in self._breakpoints:
            self._breakpoints[key] = Breakpoints(self.reach.sites[name], subject.files, copies)
        return self._breakpoints[key]

    @contextlib.contextmanager
    def _traced(self, worker: ReplayWorker, name: str, ran: Ran) -> Iterator[None]:
        """Adds to `ran` the changed functions of this build that run in the block, even if it fails."""
        if not self._tracer:
            yield
            return
        breakpoints = self._breakpoints_of(worker, name)
        libraries = {path: copy.resolve() for path, copy in breakpoints.copies.items()}
        worker.ask("trace_to", tracer=str(self._tracer.library), path=str(self._tracer.hits))
        worker.ask("put", changes=breakpoints.changes(are_set=True))
        try:
            yield
        finally:
            ran.sites.update(self._tracer.take_hits(libraries))
            if worker.loaded:
                worker.ask("put", changes=breakpoints.changes(are_set=False))

    def _apart(self, reason: str) -> None:
        self.warn(f"the builds run in a process each, which widens the margins: {reason}")
        self.is_shared = False
        if self._bench.first.loaded:
            self._bench.first.close()

    def _placed(self, call: Call, data: Path) -> tuple[ReplayWorker, ReplayWorker]:
        workers = self._workers()
        for worker in dict.fromkeys(workers):
            try:
                worker.ask("place", call=msgspec.to_builtins(call), folder=str(data))
            except Stopped as stop:
                if stop.is_for_memory:
                    raise
                message = f"the tensors of a call of {call.op} cannot be made here: {stop.detail}"
                hint = "Replay it on the kind of device that it was recorded on."
                raise UsageError("no-device", message, hint) from None
        return workers

    def replay(self, call: Call, data: Path, check: CheckConfig) -> CallResult:
        """Raises LeftOut for a call that says nothing about the edit."""
        if call.op not in self.b.ops:
            return _result(call, result="crash", detail=f"{self.b.name} has no such op")
        in_a, may_poison = Ran(set(), set()), True
        while True:
            try:
                workers = self._placed(call, data)
            except Stopped as stop:
                return _unproven(call, f"the check has too little memory for it: {stop.detail}")
            was_used, workers[1].is_used = workers[1].is_used, True
            try:
                self._require_reached(workers[0], call, in_a)
                facts = self._expected(workers, check, may_poison=may_poison)
            except Stopped as stop:
                # Such as one that calls another op by its name, which a shared process has changed.
                if (
                    self.is_shared
                    and call.op.partition("::")[0] + "::" in stop.detail
                    and "schema" in stop.detail
                ):
                    self._apart("their ops call each other by name")
                    continue
                if stop.is_fatal and may_poison and not isinstance(stop, _StoppedAtOnce):
                    may_poison = False  # It may take an output's values for indices.
                    continue
                cause = (
                    "the check has too little memory for it"
                    if stop.is_for_memory
                    else f"{self.a.name} cannot replay it"
                )
                if in_a or stop.is_for_memory:
                    return _unproven(call, f"{cause}: {stop.detail}")
                raise LeftOut(f"{cause}: {stop.detail}", ends_workers=stop.is_fatal) from None
            try:
                return self._judged(workers, call, data, facts)
            except Stopped as stop:
                if stop.is_for_memory:
                    return _unproven(call, f"the check has too little memory for it: {stop.detail}")
                # An earlier call may have done the damage: only a fresh process convicts this one.
                if not (stop.is_fatal and was_used) or stop.is_hang:
                    return _result(call, result="crash", detail=stop.detail)

    def _require_reached(self, worker: ReplayWorker, call: Call, ran: Ran) -> None:
        """If A runs into no code that B has changed, B does just the same."""
        on_device = self.reach.kernels and not _is_on_cpu(call)
        try:
            with self._traced(worker, "a", ran):
                worker.ask("call", side=self._side("a"))
        except Stopped as stop:
            raise _StoppedAtOnce(stop.detail, is_fatal=stop.is_fatal) from None
        if on_device and not (ran or self.reach.replays_all):
            ran.kernels.update(self.reach.among(worker.ask("profile", side=self._side("a"))["kernels"]))
        if not (ran or self.reach.replays_all):
            raise LeftOut(NOT_REACHED)

    def _expected(
        self, workers: tuple[ReplayWorker, ...], check: CheckConfig, *, may_poison: bool
    ) -> dict[str, Any]:
        first, second = workers
        project = self._session.project
        table = msgspec.structs.asdict(check) | {"folder": str(project.checkout / project.subfolder)}
        exchange = "" if first is second else str(first.folder / "expected")
        facts = first.ask(
            "expect", side=self._side("a"), check=table, may_poison=may_poison, save_to=exchange
        )
        return facts | {"exchange": exchange}

    def _judged(
        self, workers: tuple[ReplayWorker, ...], call: Call, data: Path, facts: dict[str, Any]
    ) -> CallResult:
        first, second = workers
        if second.flushes[self._side("b")] and not first.flushes[self._side("a")]:
            detail = "loading it has the whole process flush denormals to zero: link it without -ffast-math"
            return _result(call, result="wrong", detail=detail)
        ran = Ran(set(), set())
        with self._traced(second, "b", ran):
            finding = second.ask("judge", side=self._side("b"), load_from=facts["exchange"], runs=_RUNS)[
                "finding"
            ]
        self._warn_of_the_baseline(call, facts)
        if finding["result"] == "unproven":
            return _unproven(call, finding["detail"])
        if finding["result"] in ("same", "close"):
            if not facts["is_telling"]:
                raise LeftOut(NOT_TELLING)
            finding |= self._measured(call, lambda: self._placed(call, data), workers, ran)
            self.reach.note_judged(ran)
        return _result(call, **finding, deterministic=facts["deterministic"])

    def _warn_of_the_baseline(self, call: Call, facts: dict[str, Any]) -> None:
        if facts["undeclared"]:
            self.warn(
                f"{call.op} writes to {some(facts['undeclared'])}, which its schema does not say: compared too"
            )
        if facts["strays"]:
            self.warn(
                f"{call.op} of {self.a.name} writes outside its tensors; those writes are not held against B"
            )

    def _measured(
        self,
        call: Call,
        place: Callable[[], tuple[ReplayWorker, ReplayWorker]],
        workers: tuple[ReplayWorker, ...],
        ran: Ran,
    ) -> dict[str, Any]:
        """The fields that timing and profiling add to a result. The changed kernels that B launches join `ran`."""
        on_cpu, cold = _is_on_cpu(call), self._bench.options.cache == "cold"
        fields: dict[str, Any] = {}
        has_expectation = True
        for may_capture in (False,) if on_cpu or cold else (True, False):
            try:
                blocks = self._blocks(*workers, cold=cold, may_capture=may_capture)
            except Stopped as stop:
                if may_capture:  # A failed capture can leave the stream unusable.
                    for worker in workers:
                        worker.close()
                    workers, has_expectation = place(), False
                    continue
                # An op that works in place may not bear being repeated. B is at fault only if A bore it.
                if isinstance(stop, _StoppedInB) and not stop.is_for_memory:
                    return {"result": "crash", "detail": f"when it was called repeatedly: {stop.detail}"}
                self.warn(f"{call.op} could not be timed: {stop.detail}")
                workers, has_expectation = place(), False
                break
            fields = msgspec.structs.asdict(noise.of_blocks(blocks, on_cpu=on_cpu, shared=self.is_shared))
            fields["a_seconds"] = statistics.median(seconds for block in blocks for seconds in block.a)
            fields["b_seconds"] = fields["a_seconds"] * (1 + fields["change"] / 100)
            if not (on_cpu or cold) and noise.is_unsteady(blocks):
                self.warn(
                    "the card's times are unsteady, as when it is busy with other work: the margins are wider"
                )
            break
        if has_expectation:  # A kernel that keeps state may go wrong only after many calls.
            later = workers[1].ask("judge", side=self._side("b"), load_from="", runs=1)["finding"]
            if later["result"] not in ("same", "close"):
                return {**later, "detail": f"after many calls, {later['detail']}"}
        if not on_cpu:
            try:
                names = workers[1].ask("profile", side=self._side("b"))["kernels"]
                fields["kernels"] = self._bench.kernels.launched(self.a, self.b, names)
                ran.kernels.update(self.reach.among(names))
            except Stopped as stop:
                self.warn(f"the profiler could not say which kernels {call.op} launched: {stop.detail}")
        return fields

    def _blocks(self, first: ReplayWorker, second: ReplayWorker, **how: bool) -> list[noise.Block]:
        a, twin, b = map(self._side, ("a", "twin", "b"))
        plan = first.ask("warm_up", side=a, plan=None, **how)["plan"]
        try:
            second.ask("warm_up", side=b, plan=plan, **how)
        except Stopped as stop:
            raise _StoppedInB(stop.detail, is_fatal=stop.is_fatal) from None
        blocks = []
        for _ in range(noise.BLOCKS):
            if first is second:
                seconds = first.ask("time", sides=[a, twin, b])["seconds"]
                blocks.append(noise.Block(seconds[a], seconds[twin], seconds[b]))
                continue
            turns = random.sample(list(enumerate([(first, a), (first, a), (second, b)])), 3)
            taken = {
                place: worker.ask("time", sides=[side])["seconds"][side] for place, (worker, side) in turns
            }
            blocks.append(noise.Block(taken[0], taken[1], taken[2]))
        return blocks


class _StoppedInB(Stopped):
    pass


class _StoppedAtOnce(Stopped):
    """A has failed on the call as it was recorded."""


def _is_on_cpu(call: Call) -> bool:
    return all(span.device == "cpu" for span in call.spans)


def _result(call: Call, **fields: Any) -> CallResult:
    if fields.get("error", 0) < 0:  # JSON has no infinity.
        fields["error"] = None
    return CallResult(op=call.op, arguments=call.in_words, count=call.count, dummies=call.dummies, **fields)


def _unproven(call: Call, reason: str) -> CallResult:
    return _result(call, result="unproven", detail=reason, reason=reason)

"""Two builds in their workers: checks, times and profiles one call on both, whatever becomes of the workers."""

import contextlib
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from buildkit.base import digests
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.measure import noise, turns
from buildkit.model.config import CheckConfig
from buildkit.model.replay import Call, CallResult, ReplayOptions
from buildkit.session import Session
from buildkit.tune import reach
from buildkit.tune.reach import KernelIndex, Ran, Reach
from buildkit.tune.subject import Subject
from buildkit.tune.tracing import Breakpoints, Tracer
from buildkit.tune.worker import ReplayWorker, Stopped, Unshareable

NOT_REACHED = "the edit does not reach it"
_NOT_TELLING = "its data could not show a kernel wrong, as that of a warm-up"
_NO_MEMORY = "the check has too little memory for it"
_UNSTEADY = "the card's times are unsteady, as when it is busy with other work: the margins are wider"
_RIGHT = ("same", "close")
_BUSY_PERCENT = 20
_RUNS = 3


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


class _StoppedAtOnce(Stopped):
    """A has failed on the call as it was recorded."""


class _StoppedInB(Stopped):
    """B has failed on being called repeatedly, which A bore."""


class Pair:
    """Builds A and B for one replay. A worker holds each as a *side*: "a", its "twin" or "b"."""

    def __init__(self, bench: Workbench, session: Session, a: Subject, b: Subject, scratch: Path) -> None:
        self._bench, self._session, self._scratch = bench, session, scratch
        self.a, self.b = a, b
        self.is_shared = True
        self.warnings: dict[str, None] = {}
        self.reach = Reach()
        self._ops: set[str] = set()
        self._tracer: Tracer | None = None
        self._breakpoints: dict[tuple[Path, ...], Breakpoints] = {}

    @property
    def _worker_a(self) -> ReplayWorker:
        return self._bench.first

    @property
    def _worker_b(self) -> ReplayWorker:
        return self._bench.first if self.is_shared else self._bench.second

    def record_recipe(self, spec: dict[str, Any], sizes: dict[str, Any], folder: Path) -> str:
        """Records the call of a catalogue's recipe. Returns why it could not be, if so."""
        self._ops.add(spec["operator"])
        try:
            self._load()
            self._worker_a.ask(
                "record_recipe", spec=spec, side=self._side("a"), sizes=sizes, folder=str(folder)
            )
        except Stopped as stop:
            return stop.detail
        return ""

    def prepare(self, ops: set[str]) -> None:
        """Finds what the edit has changed, and loads the libraries that have these ops."""
        self._ops = ops
        card = self._worker_a.ask("name_card")["arch"]
        self.reach = reach.find(self._session, self.a, self.b, self._bench.kernels, card)
        if any(self.reach.sites.values()):
            try:
                self._tracer = Tracer(self._scratch, self._session.project.build_env)
            except BuildkitError:
                why = "seeing which functions run takes a C compiler, and `cc` does not work here"
                self.reach.cannot_follow(why)
        if self._worker_a.ask("ask_load").get("utilization", 0) >= _BUSY_PERCENT:
            self.warn("the card is busy with other work, which widens the margins")
        self._load()

    def warn(self, text: str) -> None:
        self.warnings[text] = None
        self._session.events.warn(text)

    def replay(self, call: Call, data: Path, check: CheckConfig) -> CallResult:
        """Checks and times one call. Raises LeftOut for one that says nothing about the edit."""
        if call.op not in self.b.ops:
            return _result(call, result="crash", detail=f"{self.b.name} has no such op")
        in_a, may_poison = Ran(), True
        while True:
            try:
                self._place(call, data)
            except Stopped as stop:
                return _unproven(call, f"{_NO_MEMORY}: {stop.detail}")
            was_used, self._worker_b.is_used = self._worker_b.is_used, True
            try:
                self._require_reached(call, in_a)
                facts = self._expect(check, may_poison=may_poison)
            except Stopped as stop:
                namespace = call.op.partition("::")[0]
                # It calls another op by its name, which a shared process has changed.
                if self.is_shared and f"{namespace}::" in stop.detail and "schema" in stop.detail:
                    self._separate("their ops call each other by name")
                    continue
                if stop.is_fatal and may_poison and not isinstance(stop, _StoppedAtOnce):
                    may_poison = False  # It may take an output's values for indices.
                    continue
                cause = _NO_MEMORY if stop.is_for_memory else f"{self.a.name} cannot replay it"
                if in_a or stop.is_for_memory:
                    return _unproven(call, f"{cause}: {stop.detail}")
                raise LeftOut(f"{cause}: {stop.detail}", ends_workers=stop.is_fatal) from None
            try:
                return self._judge(call, data, facts)
            except Stopped as stop:
                if stop.is_for_memory:
                    return _unproven(call, f"{_NO_MEMORY}: {stop.detail}")
                # An earlier call may have done the damage: only a fresh process convicts this one.
                if not (stop.is_fatal and was_used) or stop.is_hang:
                    return _result(call, result="crash", detail=stop.detail)

    def _place(self, call: Call, data: Path) -> None:
        """Has the workers make the call's tensors."""
        self._load()
        for worker in dict.fromkeys([self._worker_a, self._worker_b]):
            try:
                worker.ask("place", call=msgspec.to_builtins(call), folder=str(data))
            except Stopped as stop:
                if stop.is_for_memory:
                    raise
                message = f"the tensors of a call of {call.op} cannot be made here: {stop.detail}"
                hint = "Replay it on the kind of device that it was recorded on."
                raise UsageError("no-device", message, hint) from None

    def _require_reached(self, call: Call, ran: Ran) -> None:
        """Leaves a call out if A runs into no code that B has changed: B then does just the same."""
        try:
            with self._traced(self._worker_a, "a", ran):
                self._worker_a.ask("call", side=self._side("a"))
        except Stopped as stop:
            raise _StoppedAtOnce(stop.detail, is_fatal=stop.is_fatal) from None
        if self.reach.has_kernels and not (_is_on_cpu(call) or ran or self.reach.replays_all):
            ran |= self.reach.among(self._worker_a.ask("profile", side=self._side("a"))["kernels"])
        if not (ran or self.reach.replays_all):
            raise LeftOut(NOT_REACHED)

    def _expect(self, check: CheckConfig, *, may_poison: bool) -> dict[str, Any]:
        """Has A make the results that B must give. Returns what was learnt about the call."""
        project, worker = self._session.project, self._worker_a
        table = msgspec.structs.asdict(check) | {"folder": str(project.checkout / project.subfolder)}
        file = "" if self.is_shared else str(worker.folder / "expected")
        facts = worker.ask("expect", side=self._side("a"), check=table, may_poison=may_poison, save_to=file)
        return facts | {"file": file}

    def _judge(self, call: Call, data: Path, facts: dict[str, Any]) -> CallResult:
        worker, side, ran = self._worker_b, self._side("b"), Ran()
        if worker.flushes[side] and not self._worker_a.flushes[self._side("a")]:
            detail = "loading it has the whole process flush denormals to zero: link it without -ffast-math"
            return _result(call, result="wrong", detail=detail)
        with self._traced(worker, "b", ran):
            finding = worker.ask("judge", side=side, load_from=facts["file"], runs=_RUNS)["finding"]
        if undeclared := facts["undeclared"]:
            self.warn(f"{call.op} writes to {some(undeclared)}, which its schema does not say: compared too")
        if facts["strays"]:
            culprit = f"{call.op} of {self.a.name}"
            self.warn(f"{culprit} writes outside its tensors; those writes are not held against B")
        if finding["result"] == "unproven":
            return _unproven(call, finding["detail"])
        if finding["result"] in _RIGHT:
            if not facts["is_telling"]:
                raise LeftOut(_NOT_TELLING)
            finding |= self._measure(call, data, ran)
            self.reach.note_judged(ran)
        return _result(call, **finding, deterministic=facts["deterministic"])

    def _measure(self, call: Call, data: Path, ran: Ran) -> dict[str, Any]:
        """The fields that timing and profiling add to a result. The changed kernels that B launches join `ran`."""
        on_cpu, cold = _is_on_cpu(call), self._bench.options.cache == "cold"
        can_capture, has_expectation = not (on_cpu or cold), True
        blocks: list[noise.Block] = []
        for may_capture in (True, False) if can_capture else (False,):
            try:
                blocks = self._time(cold=cold, may_capture=may_capture)
                break
            except Stopped as stop:
                if may_capture:  # A failed capture can leave the stream unusable.
                    self._worker_a.close()
                    self._worker_b.close()
                # An op that works in place may not bear being repeated. B is at fault only if A bore it.
                elif isinstance(stop, _StoppedInB) and not stop.is_for_memory:
                    return {"result": "crash", "detail": f"when it was called repeatedly: {stop.detail}"}
                else:
                    self.warn(f"{call.op} could not be timed: {stop.detail}")
                self._place(call, data)
                has_expectation = False
        fields = _timing(blocks, on_cpu=on_cpu, shared=self.is_shared) if blocks else {}
        if blocks and can_capture and noise.is_unsteady(blocks):
            self.warn(_UNSTEADY)
        if has_expectation:  # A kernel that keeps state may go wrong only after many calls.
            later = self._worker_b.ask("judge", side=self._side("b"), load_from="", runs=1)["finding"]
            if later["result"] not in _RIGHT:
                return {**later, "detail": f"after many calls, {later['detail']}"}
        if not on_cpu:
            try:
                names = self._worker_b.ask("profile", side=self._side("b"))["kernels"]
                fields["kernels"] = self._bench.kernels.launched(self.a, self.b, names)
                ran |= self.reach.among(names)
            except Stopped as stop:
                self.warn(f"the profiler could not say which kernels {call.op} launched: {stop.detail}")
        return fields

    def _time(self, **how: bool) -> list[noise.Block]:
        sides = [self._side(name) for name in noise.Block._fields]
        workers = self._worker_a, self._worker_a, self._worker_b
        plan = self._worker_a.ask("warm_up", side=self._side("a"), plan=None, **how)["plan"]
        try:
            self._worker_b.ask("warm_up", side=self._side("b"), plan=plan, **how)
        except Stopped as stop:
            raise _StoppedInB(stop.detail, is_fatal=stop.is_fatal) from None
        if self.is_shared:  # The worker takes the turns itself.
            answers = (self._worker_a.ask("time", sides=sides)["seconds"] for _ in range(noise.BLOCKS))
            return [noise.Block(*(seconds[side] for side in sides)) for seconds in answers]

        def time(number: int) -> Any:
            return workers[number].ask("time", sides=[sides[number]])["seconds"][sides[number]]

        return list(map(noise.Block, *turns.take(time, turns.shuffled(noise.BLOCKS, len(sides)))))

    def _side(self, name: str) -> str:
        """What the workers call a side. One that is kept from an earlier replay may have it loaded already."""
        subject = self.b if name == "b" else self.a
        targets = sorted(key for key, each in subject.targets.items() if self._ops & set(each.evidence.ops))
        # B is loaded anew for other breakpoints, to see which of them it runs into as it loads.
        version = digests.of_values(subject.digests, name == "b" and self._tracer and str(self._scratch))
        return f"{name if self.is_shared or name == 'b' else 'a'} {version} {targets}"

    def _load(self) -> None:
        """Starts the workers and loads the builds, as far as that is still to do."""
        if self.is_shared:
            try:
                for name in ("a", "twin"):
                    self._worker_a.load(self._session, self._side(name), self.a, self._ops, shared=True)
                self._load_b()
                return
            except Unshareable as reason:
                self._separate(str(reason))
        self._worker_b.warm_up()
        self._worker_a.load(self._session, self._side("a"), self.a, self._ops, shared=False)
        self._load_b()

    def _load_b(self) -> None:
        worker, side, tracer = self._worker_b, self._side("b"), self._tracer
        is_new = side not in worker.loaded

        def set_breakpoints(_: object) -> None:
            if tracer:
                worker.ask("trace_to", tracer=str(tracer.library), path=str(tracer.hits))
                self._breakpoints_of(worker, "b").set_in_files()

        worker.load(self._session, side, self.b, self._ops, shared=self.is_shared, before=set_breakpoints)
        if tracer and is_new:
            worker.ask("put", changes=self._breakpoints_of(worker, "b").changes(are_set=False))
            self.reach.note_loading(tracer.take_hits(worker.copies[side]))

    def _separate(self, reason: str) -> None:
        self.warn(f"the builds run in a process each, which widens the margins: {reason}")
        self.is_shared = False
        if self._worker_a.loaded:
            self._worker_a.close()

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
        # Now, as a worker that dies takes its folder along.
        libraries = {path: copy.resolve() for path, copy in breakpoints.copies.items()}
        worker.ask("trace_to", tracer=str(self._tracer.library), path=str(self._tracer.hits))
        worker.ask("put", changes=breakpoints.changes(are_set=True))
        try:
            yield
        finally:
            ran |= self._tracer.take_hits(libraries)
            if worker.loaded:
                worker.ask("put", changes=breakpoints.changes(are_set=False))


def _timing(blocks: list[noise.Block], *, on_cpu: bool, shared: bool) -> dict[str, Any]:
    fields = msgspec.structs.asdict(noise.of_blocks(blocks, on_cpu=on_cpu, shared=shared))
    seconds = statistics.median(each for block in blocks for each in block.a)
    return fields | {"a_seconds": seconds, "b_seconds": seconds * (1 + fields["change"] / 100)}


def _is_on_cpu(call: Call) -> bool:
    return all(span.device == "cpu" for span in call.spans)


def _result(call: Call, **fields: Any) -> CallResult:
    if fields.get("error", 0) < 0:  # JSON has no infinity.
        fields["error"] = None
    return CallResult(op=call.op, arguments=call.in_words, count=call.count, dummies=call.dummies, **fields)


def _unproven(call: Call, reason: str) -> CallResult:
    return _result(call, result="unproven", detail=reason, reason=reason)

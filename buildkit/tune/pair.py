"""Two builds in their workers: checks, times and profiles one call on both, whatever becomes of the workers."""

import contextlib
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from buildkit.base import digests
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.binary import names
from buildkit.measure import noise, turns
from buildkit.model.config import CheckConfig
from buildkit.model.replay import Call, CallResult, ReplayOptions
from buildkit.session import Session
from buildkit.tune import reach
from buildkit.tune.reach import KernelIndex, Ran, Reach, Site
from buildkit.tune.subject import Subject
from buildkit.tune.tracing import Breakpoints, Tracer
from buildkit.tune.worker import ReplayWorker, Stopped, Unshareable

NOT_REACHED = "the edit does not reach it"
_NOT_TELLING = "its data could not show a kernel wrong, as that of a warm-up"
_NO_MEMORY = "the check has too little memory for it"
_UNSTEADY = "the card's times are unsteady, as when it is busy with other work: the margins are wider"
_RIGHT = ("same", "close")
BUSY_PERCENT = 20
_RUNS = 3
# In a sweep, a call is timed no further once this many blocks show it slower than the best, by this many percent.
_FIRST_BLOCKS, _CLEARLY = 2, 10


class Workbench(NamedTuple):
    """What lasts from one replay to the next. `second` is used only if the builds cannot share a process."""

    first: ReplayWorker
    second: ReplayWorker
    kernels: KernelIndex
    options: ReplayOptions
    # The profiler's names for what a build launches in a call, by a digest of the two.
    launches: dict[str, list[str]]
    # Whether the workers keep calls' data, and A's results, for the next replay.
    keeps_calls: bool


class Incomplete(Exception):
    """A draft has left out instances that a verdict needs: these `symbols`, or with none, it is not known which."""

    def __init__(self, reason: str, symbols: Iterable[str] = ()) -> None:
        self.reason, self.symbols = reason, set(symbols)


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
        self._has_kernels = bool(bench.kernels.of(b))
        # In a sweep, the best change so far of the call at hand.
        self.to_beat: float | None = None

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

    def launches_of_a(self, calls: list[Call], data: Path) -> set[str]:
        """The profiler's names for the kernels that A launches. A call that fails says nothing."""
        self._ops, found = {call.op for call in calls}, set()
        for call in calls:
            with contextlib.suppress(Stopped):
                self._place(call, data)
                found.update(self._launched_by_a(call))
        return found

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
        if self._worker_a.ask("ask_load").get("utilization", 0) >= BUSY_PERCENT:
            self.warn("the card is busy with other work, which widens the margins")
        self._load()

    def warn(self, text: str) -> None:
        self.warnings[text] = None
        self._session.events.warn(text)

    def replay(self, call: Call, data: Path, check: CheckConfig) -> CallResult:
        """Checks and times one call. Raises LeftOut for one that says nothing about the edit."""
        result = self._replay(call, data, check)
        if result.result not in _RIGHT and self._bench.keeps_calls:  # B may have written to any memory.
            for worker in (each for each in (self._worker_a, self._worker_b) if each.loaded):
                with contextlib.suppress(Stopped):
                    worker.ask("forget_calls")
        return result

    def _replay(self, call: Call, data: Path, check: CheckConfig) -> CallResult:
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
                self._require_compiled(call, is_host_changed=any(isinstance(each, Site) for each in in_a))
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
                worker.ask(
                    "place", call=msgspec.to_builtins(call), folder=str(data), keep=self._bench.keeps_calls
                )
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
        if (self.reach.has_kernels or self.reach.left_out) and not (ran or self.reach.replays_all):
            launched = self._launched_by_a(call)
            self._require_none_left_out(call, launched)
            ran |= self.reach.among(launched)
        if not (ran or self.reach.replays_all):
            raise LeftOut(NOT_REACHED)

    def _launched_by_a(self, call: Call) -> list[str]:
        key, known = digests.of_values(self.a.digests, msgspec.to_builtins(call)), self._bench.launches
        if key not in known:
            known[key] = self._worker_a.ask("profile", side=self._side("a"))["kernels"]
        return known[key]

    def _require_compiled(self, call: Call, *, is_host_changed: bool) -> None:
        """Sees what B launches before its results are believed: an instance that was left out does nothing."""
        if not self.reach.left_out:
            return
        try:
            launched = self._worker_b.ask("profile", side=self._side("b"))["kernels"]
        except Stopped as stop:
            if is_host_changed and not stop.is_for_memory:
                raise Incomplete(f"{call.op} fails, perhaps for an instance that was left out") from None
            raise
        self._require_none_left_out(call, launched)

    def _require_none_left_out(self, call: Call, launched: list[str]) -> None:
        if symbols := self.reach.left_out_among(launched):
            instances = some(map(names.signature, names.demangle(sorted(symbols))), 2)
            raise Incomplete(f"{call.op} launches {instances}, which was left out", symbols)
        # Demanglers differ, so a name that is not found may still be that of an empty kernel.
        families = set(map(names.family, self.b.left_out))
        for name in (each for each in set(launched) if names.family(each) in families):
            if not any(self._bench.kernels.find(each, name) for each in (self.a, self.b)):
                raise Incomplete(f"which instance the profiler calls {names.signature(name)} is not known")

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
                self._require_compiled(call, is_host_changed=False)
                return {**later, "detail": f"after many calls, {later['detail']}"}
        if self._has_kernels or not on_cpu:
            try:
                launched = self._worker_b.ask("profile", side=self._side("b"))["kernels"]
                self._require_none_left_out(call, launched)
                fields["kernels"] = self._bench.kernels.launched(self.a, self.b, launched)
                ran |= self.reach.among(launched)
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
            blocks: list[noise.Block] = []
            while len(blocks) < noise.BLOCKS and not self._has_lost(blocks):
                seconds = self._worker_a.ask("time", sides=sides)["seconds"]
                blocks.append(noise.Block(*(seconds[side] for side in sides)))
            return blocks

        def time(number: int) -> Any:
            return workers[number].ask("time", sides=[sides[number]])["seconds"][sides[number]]

        return list(map(noise.Block, *turns.take(time, turns.shuffled(noise.BLOCKS, len(sides)))))

    def _has_lost(self, blocks: list[noise.Block]) -> bool:
        if self.to_beat is None or len(blocks) < _FIRST_BLOCKS:
            return False
        timing = noise.of_blocks(blocks, on_cpu=False, shared=True)
        return (timing.change or 0) - (timing.margin or 0) > self.to_beat + _CLEARLY

    def _side(self, name: str) -> str:
        """What the workers call a side. One that is kept from an earlier replay may have it loaded already."""
        subject = self.b if name == "b" else self.a
        targets = subject.targets_with(self._ops)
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

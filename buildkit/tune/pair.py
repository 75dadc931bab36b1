"""Two builds in their workers: checks, times and profiles one call on both, whatever becomes of the workers."""

import contextlib
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from buildkit.base import digests
from buildkit.base.errors import BuildkitError, some
from buildkit.binary import names
from buildkit.measure import noise, turns
from buildkit.model.config import CheckConfig
from buildkit.model.replay import Call, CallResult, ReplayOptions
from buildkit.tune import reach
from buildkit.tune.python_reach import Usage
from buildkit.tune.reach import KernelIndex, Ran, Site
from buildkit.tune.sides import Edit, FunctionSides, NotInA, OpSides, Sides, StoppedInB
from buildkit.tune.tracing import Tracer
from buildkit.tune.view_worker import ViewWorker
from buildkit.tune.worker import ReplayWorker, Stopped

NOT_REACHED = "the edit does not reach it"
_NOT_TELLING = "its data could not show a kernel wrong, as that of a warm-up"
_NO_MEMORY = "the check has too little memory for it"
_UNSTEADY = "the card's times are unsteady, as when it is busy with other work: the margins are wider"
_RIGHT = ("same", "close")
BUSY_PERCENT = 20
_RUNS = 3
# In a sweep, a call is timed no further once this many blocks show it slower than the best, by this many percent.
_FIRST_BLOCKS, _CLEARLY = 2, 10
# Otherwise the same holds against A, after the fewest blocks for which the margin is still a 95% interval.
_ENOUGH_BLOCKS = 3


class Workbench(NamedTuple):
    """What lasts from one replay to the next. `second` is used only if the builds cannot share a process."""

    first: ReplayWorker
    second: ReplayWorker
    # For the calls of functions: A's view, and B's.
    views: tuple[ViewWorker, ViewWorker]
    kernels: KernelIndex
    options: ReplayOptions
    # The profiler's names for what a build launches in a call, by a digest of the two.
    launches: dict[str, list[str]]
    # Whether the workers keep calls' data, and A's results, for the next replay.
    keeps_calls: bool
    # Why a call has ended A's worker, by a digest of the two. Trying it again would cost a start.
    fatal: dict[str, str]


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


class Pair:
    """Builds A and B for one replay."""

    def __init__(self, bench: Workbench, edit: Edit, scratch: Path) -> None:
        self._bench, self.edit, self._scratch = bench, edit, scratch
        self._for_ops = OpSides(edit, bench.first, bench.second)
        self._for_functions = FunctionSides(edit, *bench.views, bench.options.ops)
        # Those of the call at hand; and if that is a function's, what it has used of A.
        self._sides: Sides = self._for_ops
        self._usage_of_a = Usage()
        # In a sweep, the best change so far of the call at hand.
        self.to_beat: float | None = None
        # Those that have been rehearsed or judged.
        self.function_calls: list[Call] = []

    @property
    def processes(self) -> int:
        return 1 if self._for_ops.is_shared and not self._bench.views[1].loaded else 2

    def record_recipe(self, spec: dict[str, Any], sizes: dict[str, Any], folder: Path) -> str:
        """Records the call of a catalogue's recipe. Returns why it could not be, if so."""
        self._for_ops.ops.add(spec["operator"])
        try:
            self._for_ops.load()
            self._sides.a.ask(
                "record_recipe", spec=spec, side=self._sides.side("a"), sizes=sizes, folder=str(folder)
            )
        except Stopped as stop:
            return stop.detail
        return ""

    def rehearse(self, calls: list[Call], data: Path, between_calls: Callable[[], None]) -> set[str]:
        """Runs the calls on A. Returns the profiler's names for its libraries' kernels. One that fails says nothing."""
        self._for_ops.ops, found = {call.op for call in calls if not call.is_function}, set()
        for call in calls:
            between_calls()
            with contextlib.suppress(Stopped):
                self._sides = self._for_functions if call.is_function else self._for_ops
                if call.is_function:
                    self._for_functions.rehearse(call, data, keep=self._bench.keeps_calls)
                    self.function_calls.append(call)
                else:
                    self._place(call, data)
                if not call.is_launcher and self._bench.kernels.of(self.edit.a):
                    found.update(self._launched_by_a(call))
        return found

    def prepare(self, calls: list[Call]) -> None:
        """Finds what the edit has changed, and loads the libraries that have these calls' ops."""
        ops = self._for_ops.ops = {call.op for call in calls if not call.is_function}
        has_functions = self.edit.has_functions = any(call.is_function for call in calls)
        self._sides = self._for_functions if has_functions and not ops else self._for_ops
        card = self._sides.a.ask("name_card")["arch"]
        self.edit.reach = reach.find(
            self.edit.session,
            self.edit.a,
            self.edit.b,
            self._bench.kernels,
            card,
            follows_files=has_functions,
        )
        if any(self.edit.reach.sites.values()):
            try:
                self.edit.tracer = Tracer(self._scratch, self.edit.session.project.build_env)
            except BuildkitError:
                why = "seeing which functions run takes a C compiler, and `cc` does not work here"
                self.edit.reach.cannot_follow(why)
        if self._sides.a.ask("ask_load").get("utilization", 0) >= BUSY_PERCENT:
            self.edit.warn("the card is busy with other work, which widens the margins")
        if ops:
            self._for_ops.load()

    def replay(self, call: Call, data: Path, check: CheckConfig) -> CallResult:
        """Checks and times one call. Raises LeftOut for one that says nothing about the edit."""
        key = self._key_in_a(call)
        if key in self._bench.fatal:
            raise LeftOut(self._bench.fatal[key], ends_workers=True)
        try:
            result = self._replay(call, data, check)
        except LeftOut as left_out:
            # An op may have met the damage of a B that shared its process.
            if left_out.ends_workers and call.is_function:
                self._bench.fatal[key] = left_out.reason
            raise
        if call.is_function:
            self.function_calls.append(call)
        if result.result not in _RIGHT and self._sides.b.loaded:  # B may have written to any memory.
            with contextlib.suppress(Stopped):
                self._sides.b.ask("forget_results")
        return result

    def _replay(self, call: Call, data: Path, check: CheckConfig) -> CallResult:
        if not call.is_function and call.op not in self.edit.b.ops:
            return _result(call, result="crash", detail=f"{self.edit.b.name} has no such op")
        in_a, may_poison = Ran(), True
        while True:
            try:
                self._place(call, data)
            except NotInA as stop:
                raise LeftOut(
                    f"{self.edit.a.name} cannot replay it: {stop.detail}", ends_workers=True
                ) from None
            except StoppedInB as stop:
                return _result(call, result="crash", detail=f"it cannot be imported: {stop.detail}")
            except Stopped as stop:
                cause = _NO_MEMORY if stop.is_for_memory else "the check could not start"
                return _unproven(call, f"{cause}: {stop.detail}")
            was_used, self._sides.b.is_used = self._sides.b.is_used, True
            try:
                self._require_reached(call, in_a)
                facts = self._expect(check, may_poison=may_poison)
            except Stopped as stop:
                namespace = call.op.partition("::")[0]
                # It calls another op by its name, which a shared process has changed.
                if self._sides.is_shared and f"{namespace}::" in stop.detail and "schema" in stop.detail:
                    self._for_ops.separate("their ops call each other by name")
                    continue
                if stop.is_fatal and may_poison and not isinstance(stop, _StoppedAtOnce):
                    may_poison = False  # It may take an output's values for indices.
                    continue
                cause = _NO_MEMORY if stop.is_for_memory else f"{self.edit.a.name} cannot replay it"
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
        self._sides = self._for_functions if call.is_function else self._for_ops
        self._sides.place(call, data, keep=self._bench.keeps_calls)

    def _require_reached(self, call: Call, ran: Ran) -> None:
        """Leaves a call out if A runs into no code that B has changed: B then does just the same."""
        facts = self._call_a(ran)
        if functions := {each for each in ran if isinstance(each, Site)}:
            again = Ran()
            self._call_a(again)
            # What runs only once, as for a static variable, may change any later call.
            self.edit.reach.is_everywhere |= not functions <= again
        self._usage_of_a, python = Usage.of(facts), self.edit.python
        if call.is_function and python and python.reaches(self._usage_of_a):
            ran.add(call.op)
        elif python and not self.edit.is_in_a_library:
            raise LeftOut(NOT_REACHED)
        if (self.edit.reach.has_kernels or self.edit.reach.left_out) and not (
            ran or self.edit.reach.replays_all
        ):
            launched = self._launched_by_a(call)
            self._require_none_left_out(call, launched)
            ran |= self.edit.reach.among(launched)
        if not (ran or self.edit.reach.replays_all):
            raise LeftOut(NOT_REACHED)

    def _call_a(self, ran: Ran) -> dict[str, Any]:
        try:
            with self._sides.traced("a", ran):
                return self._sides.a.ask("call", side=self._sides.side("a"))
        except Stopped as stop:
            raise _StoppedAtOnce(stop.detail, is_fatal=stop.is_fatal) from None

    def _key_in_a(self, call: Call) -> str:
        return digests.of_values(self.edit.a.digests, self.edit.a.package, msgspec.to_builtins(call))

    def _launched_by_a(self, call: Call) -> list[str]:
        key, known = self._key_in_a(call), self._bench.launches
        if key not in known:
            known[key] = self._sides.a.ask("profile", side=self._sides.side("a"))["kernels"]
        return known[key]

    def _require_compiled(self, call: Call, *, is_host_changed: bool) -> None:
        """Sees what B launches before its results are believed: an instance that was left out does nothing."""
        if not self.edit.reach.left_out:
            return
        try:
            launched = self._sides.b.ask("profile", side=self._sides.side("b"))["kernels"]
        except Stopped as stop:
            if is_host_changed and not stop.is_for_memory:
                raise Incomplete(f"{call.op} fails, perhaps for an instance that was left out") from None
            raise
        self._require_none_left_out(call, launched)

    def _require_none_left_out(self, call: Call, launched: list[str]) -> None:
        if symbols := self.edit.reach.left_out_among(launched):
            instances = some(map(names.signature, names.demangle(sorted(symbols))), 2)
            raise Incomplete(f"{call.op} launches {instances}, which was left out", symbols)
        # Demanglers differ, so a name that is not found may still be that of an empty kernel.
        families = set(map(names.family, self.edit.b.left_out))
        for name in (each for each in set(launched) if names.family(each) in families):
            if not any(self._bench.kernels.find(each, name) for each in (self.edit.a, self.edit.b)):
                raise Incomplete(f"which instance the profiler calls {names.signature(name)} is not known")

    def _expect(self, check: CheckConfig, *, may_poison: bool) -> dict[str, Any]:
        """Has A make the results that B must give. Returns what was learnt about the call."""
        project, worker = self.edit.session.project, self._sides.a
        table = msgspec.structs.asdict(check) | {"folder": str(project.checkout / project.subfolder)}
        file = "" if self._sides.is_shared else str(worker.folder / "expected")
        facts = worker.ask(
            "expect", side=self._sides.side("a"), check=table, may_poison=may_poison, save_to=file
        )
        return facts | {"file": file}

    def _judge(self, call: Call, data: Path, facts: dict[str, Any]) -> CallResult:
        worker, side, ran = self._sides.b, self._sides.side("b"), Ran()
        if worker.flushes[side] and not self._sides.a.flushes[self._sides.side("a")]:
            detail = "loading it has the whole process flush denormals to zero: link it without -ffast-math"
            return _result(call, result="wrong", detail=detail)
        with self._sides.traced("b", ran):
            # First, to see what runs only once.
            usage = Usage.of(worker.ask("call", side=side)) if call.is_function else Usage()
            finding = worker.ask("judge", side=side, load_from=facts["file"], runs=_RUNS)["finding"]
        if (undeclared := facts["undeclared"]) and not call.is_function:
            self.edit.warn(
                f"{call.op} writes to {some(undeclared)}, which its schema does not say: compared too"
            )
        if facts["strays"]:
            culprit = f"{call.op} of {self.edit.a.name}"
            self.edit.warn(f"{culprit} writes outside its tensors; those writes are not held against B")
        if finding["result"] == "unproven":
            return _unproven(call, finding["detail"])
        if finding["result"] in _RIGHT:
            if not facts["is_telling"]:
                raise LeftOut(_NOT_TELLING)
            old, new = (reach.compiled_at_run_time(each.binaries) for each in (self._usage_of_a, usage))
            finding |= self._measure(call, data, ran)
            finding["kernels"] = [*finding.get("kernels", []), *reach.as_launched(old, new)]
            self.edit.reach.note_judged(ran)
            if call.is_function and self.edit.python:
                self.edit.python.note_judged(usage, self._usage_of_a.opened)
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
                    self._sides.a.close()
                    self._sides.b.close()
                # An op that works in place may not bear being repeated. B is at fault only if A bore it.
                elif isinstance(stop, StoppedInB) and not stop.is_for_memory:
                    return {"result": "crash", "detail": f"when it was called repeatedly: {stop.detail}"}
                else:
                    self.edit.warn(f"{call.op} could not be timed: {stop.detail}")
                self._place(call, data)
                has_expectation = False
        fields = _timing(blocks, on_cpu=on_cpu, shared=self._sides.is_shared) if blocks else {}
        if blocks and can_capture and noise.is_unsteady(blocks):
            self.edit.warn(_UNSTEADY)
        if has_expectation:  # A kernel that keeps state may go wrong only after many calls.
            later = self._sides.b.ask("judge", side=self._sides.side("b"), load_from="", runs=1)["finding"]
            if later["result"] not in _RIGHT:
                self._require_compiled(call, is_host_changed=False)
                return {**later, "detail": f"after many calls, {later['detail']}"}
        if not on_cpu or self._bench.kernels.of(self.edit.b):
            try:
                launched = self._sides.b.ask("profile", side=self._sides.side("b"))["kernels"]
                self._require_none_left_out(call, launched)
                fields["kernels"] = self._bench.kernels.launched(self.edit.a, self.edit.b, launched)
                ran |= self.edit.reach.among(launched)
            except Stopped as stop:
                self.edit.warn(f"the profiler could not say which kernels {call.op} launched: {stop.detail}")
        return fields

    def _time(self, **how: bool) -> list[noise.Block]:
        sides = [self._sides.side(name) for name in noise.Block._fields]
        plan = self._sides.a.ask("warm_up", side=self._sides.side("a"), plan=None, **how)["plan"]
        try:
            self._sides.b.ask("warm_up", side=self._sides.side("b"), plan=plan, **how)
        except Stopped as stop:
            raise StoppedInB(stop.detail, is_fatal=stop.is_fatal) from None
        blocks: list[noise.Block] = []
        while len(blocks) < noise.BLOCKS and not self._has_lost(blocks):
            blocks.append(noise.Block(*self._block(sides)))
        return blocks

    def _block(self, sides: list[str]) -> list[list[float]]:
        """Each side's seconds in one block of turns."""
        if self._sides.is_shared:  # The worker takes the turns itself.
            seconds = self._sides.a.ask("time", sides=sides)["seconds"]
            return [seconds[side] for side in sides]
        workers = self._sides.a, self._sides.a, self._sides.b

        def time(number: int) -> Any:
            return workers[number].ask("time", sides=[sides[number]])["seconds"][sides[number]]

        return [times for (times,) in turns.take(time, turns.shuffled(1, len(sides)))]

    def _has_lost(self, blocks: list[noise.Block]) -> bool:
        if len(blocks) < (_ENOUGH_BLOCKS if self.to_beat is None else _FIRST_BLOCKS):
            return False
        timing = noise.of_blocks(blocks, on_cpu=False, shared=True)
        allowed = self._bench.options.max_slowdown if self.to_beat is None else self.to_beat
        return (timing.change or 0) - (timing.margin or 0) > (allowed or 0) + _CLEARLY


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

"""One replay: each call is checked, timed and profiled on two builds, whatever becomes of the workers."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from buildkit.base import digests
from buildkit.base.errors import UsageError, some
from buildkit.base.events import Activity
from buildkit.model.replay import RESULTS, Call, CallResult, Replay, SkippedCall
from buildkit.session import Session
from buildkit.tune import calls as call_sources
from buildkit.tune import margins
from buildkit.tune.launched import KernelIndex
from buildkit.tune.side_by_side import Unshareable
from buildkit.tune.subject import Subject
from buildkit.tune.worker import ReplayWorker, Stopped

_BUSY_PERCENT = 20


class Workbench(NamedTuple):
    """What lasts from one replay to the next. `second` is used only if the builds cannot share a process."""

    first: ReplayWorker
    second: ReplayWorker
    kernels: KernelIndex
    cache: Literal["warm", "cold"]


class Pair:
    def __init__(self, bench: Workbench, session: Session, a: Subject, b: Subject) -> None:
        self._bench, self._session, self._a, self._b = bench, session, a, b
        self._is_shared, self._ops = True, set[str]()
        self._warnings: dict[str, None] = {}

    def cook(self, spec: dict[str, Any], sizes: dict[str, Any], folder: Path) -> str:
        """Records the call of a catalogue's recipe. Returns why it could not be, if so."""
        self._ops.add(spec["operator"])
        try:
            self._workers()[0].ask("cook", spec=spec, side=self._side("a"), sizes=sizes, folder=str(folder))
        except Stopped as stop:
            return stop.detail
        return ""

    def replay(self, source: call_sources.CallSource) -> Replay:
        a, b, events = self._a, self._b, self._session.events
        known = a.ops
        reasons = [
            call.lacks or ("" if call.op in known else f"{a.name} has no such op") for call in source.calls
        ]
        pairs = list(zip(source.calls, reasons, strict=True))
        skipped = [
            SkippedCall(call.op, call.in_words, call.count, reason) for call, reason in pairs if reason
        ]
        wanted = [call for call, reason in pairs if not reason]
        if not wanted:
            message = f"no call of '{source.name}' can be replayed: {some(dict.fromkeys(reasons), 2)}"
            raise UsageError(
                "no-calls", message, "Record the program again, with graphs off or a higher --limit."
            )
        self._ops = {call.op for call in wanted}
        if self._bench.first.ask("ask_load").get("utilization", 0) >= _BUSY_PERCENT:
            self._warn("the card is busy with other work, which widens the margins")
        results = []
        for number, call in enumerate(wanted, 1):
            events.progress([Activity(f"{call.op}, call {number} of {len(wanted)}", time.time())])
            results.append(self._one(call, source.data))
        self._warn_of_what_was_missed(results, skipped)
        result = max((call.result for call in results), key=RESULTS.index)
        assert a.build
        return Replay(
            a=a.build,
            b=b.build,
            recording=source.name,
            created=time.time(),
            cache=self._bench.cache,
            processes=1 if self._is_shared else 2,
            result=result,
            calls=results,
            skipped=skipped,
            warnings=list(self._warnings),
            **msgspec.structs.asdict(margins.total(results)),
        )

    def _warn(self, text: str) -> None:
        self._warnings[text] = None
        self._session.events.warn(text)

    def _warn_of_what_was_missed(self, results: list[CallResult], skipped: list[SkippedCall]) -> None:
        a, b, launched = self._a, self._b, [kernel for call in results for kernel in call.kernels]
        if skipped:
            self._warn(
                f"{len(skipped)} of the calls were left out, such as one of {skipped[0].op}: {skipped[0].reason}"
            )
        if a.build != b.build and a.digests == b.digests:
            self._warn(f"{a.name} and {b.name} have the same libraries")
        elif a.build != b.build and launched and not any(kernel.changed for kernel in launched):
            self._warn(
                f"{b.name} changed no kernel that these calls launch: only host code can make a difference"
            )

    def _side(self, name: str) -> str:
        """A worker that is kept has it loaded already."""
        subject = self._b if name == "b" else self._a
        targets = sorted(key for key, target in subject.targets.items() if self._ops & set(target.ops))
        return f"{name if self._is_shared or name == 'b' else 'a'} {digests.of_values(subject.digests)} {targets}"

    def _workers(self) -> tuple[ReplayWorker, ReplayWorker]:
        """Those that run A and B, started and loaded if need be."""
        first, second, session = self._bench.first, self._bench.second, self._session
        if self._is_shared:
            try:
                for name, subject in (("a", self._a), ("twin", self._a), ("b", self._b)):
                    first.load(session, self._side(name), subject, self._ops, shared=True)
                return first, first
            except Unshareable as reason:
                self._apart(str(reason))
        second.warm_up()
        first.load(session, self._side("a"), self._a, self._ops, shared=False)
        second.load(session, self._side("b"), self._b, self._ops, shared=False)
        return first, second

    def _apart(self, reason: str) -> None:
        self._warn(f"the builds run in a process each, which widens the margins: {reason}")
        self._is_shared = False
        if self._bench.first.loaded:
            self._bench.first.close()

    def _placed(self, call: Call, data: Path) -> tuple[ReplayWorker, ReplayWorker]:
        workers = self._workers()
        for worker in dict.fromkeys(workers):
            try:
                worker.ask("place", call=msgspec.to_builtins(call), folder=str(data))
            except Stopped as stop:
                message = f"the tensors of a call of {call.op} cannot be made here: {stop.detail}"
                hint = "Replay it on the kind of device that it was recorded on, with enough free memory."
                raise UsageError("no-device", message, hint) from None
        return workers

    def _one(self, call: Call, data: Path) -> CallResult:
        def result(**fields: Any) -> CallResult:
            return CallResult(op=call.op, arguments=call.in_words, count=call.count, **fields)

        if call.op not in self._b.ops:
            return result(result="crash", detail=f"{self._b.name} has no such op")
        may_poison = True
        while True:
            first, second = self._placed(call, data)
            was_used, exchange = second.is_used, "" if first is second else str(first.folder / "expected")
            second.is_used = True
            try:
                facts = first.ask("expect", side=self._side("a"), may_poison=may_poison, save_to=exchange)
            except Stopped as stop:
                if stop.is_fatal and may_poison:  # It may take an output's values for indices.
                    may_poison = False
                    continue
                # Such as one that calls another op by its name, which a shared process has changed.
                if (
                    self._is_shared
                    and call.op.partition("::")[0] + "::" in stop.detail
                    and "schema" in stop.detail
                ):
                    self._apart("their ops call each other by name")
                    continue
                return result(result="crash", detail=f"in {self._a.name}, the baseline: {stop.detail}")
            try:
                finding = second.ask("judge", side=self._side("b"), load_from=exchange)["finding"]
                break
            except Stopped as stop:
                # An earlier call may have done the damage: only a fresh process convicts this one.
                if not (stop.is_fatal and was_used) or stop.is_hang:
                    return result(result="crash", detail=stop.detail)
        self._warn_of_the_baseline(call, facts)
        finding["error"] = None if finding["error"] < 0 else finding["error"]
        if finding["result"] in ("same", "close"):
            finding |= self._measured(call, lambda: self._placed(call, data), (first, second))
        return result(**finding, deterministic=facts["deterministic"])

    def _warn_of_the_baseline(self, call: Call, facts: dict[str, Any]) -> None:
        if facts["undeclared"]:
            self._warn(
                f"{call.op} writes to {some(facts['undeclared'])}, which its schema does not say: compared too"
            )
        if facts["strays"]:
            self._warn(
                f"{call.op} of {self._a.name} writes outside its tensors; those writes are not held against B"
            )
        if not facts["has_outputs"]:
            self._warn(f"{call.op} returns nothing and changes no tensor, so there is nothing to compare")

    def _measured(
        self,
        call: Call,
        place: Callable[[], tuple[ReplayWorker, ReplayWorker]],
        workers: tuple[ReplayWorker, ...],
    ) -> dict[str, Any]:
        """The fields that timing and profiling add to a result."""
        on_cpu, cold = all(span.device == "cpu" for span in call.spans), self._bench.cache == "cold"
        fields: dict[str, Any] = {}
        for may_capture in (False,) if on_cpu or cold else (True, False):
            try:
                blocks = self._blocks(*workers, cold=cold, may_capture=may_capture)
            except Stopped as stop:
                if may_capture:  # A failed capture can leave the stream unusable.
                    for worker in workers:
                        worker.close()
                    workers = place()
                    continue
                # An op that works in place may not bear being repeated. B is at fault only if A bore it.
                if isinstance(stop, _StoppedInB):
                    return {"result": "crash", "detail": f"when it was called repeatedly: {stop.detail}"}
                self._warn(f"{call.op} could not be timed: {stop.detail}")
                return fields
            fields = msgspec.structs.asdict(margins.change(blocks, on_cpu=on_cpu, shared=self._is_shared))
            fields["a_seconds"] = statistics.median(seconds for block in blocks for seconds in block.a)
            fields["b_seconds"] = fields["a_seconds"] * (1 + fields["change"] / 100)
            if not (on_cpu or cold) and margins.is_unsteady(blocks):
                self._warn(
                    "the card's times are unsteady, as when it is busy with other work: the margins are wider"
                )
            break
        if not on_cpu:
            try:
                names = workers[1].ask("profile", side=self._side("b"))["kernels"]
                fields["kernels"] = self._bench.kernels.launched(self._a, self._b, names)
            except Stopped as stop:
                self._warn(f"the profiler could not say which kernels {call.op} launched: {stop.detail}")
        return fields

    def _blocks(self, first: ReplayWorker, second: ReplayWorker, **how: bool) -> list[margins.Block]:
        a, twin, b = map(self._side, ("a", "twin", "b"))
        plan = first.ask("warm_up", side=a, plan=None, **how)["plan"]
        try:
            second.ask("warm_up", side=b, plan=plan, **how)
        except Stopped as stop:
            raise _StoppedInB(stop.detail, is_fatal=stop.is_fatal) from None
        blocks = []
        for _ in range(margins.BLOCKS):
            if first is second:
                seconds = first.ask("time", sides=[a, twin, b])["seconds"]
                blocks.append(margins.Block(seconds[a], seconds[twin], seconds[b]))
                continue
            turns = random.sample(list(enumerate([(first, a), (first, a), (second, b)])), 3)
            taken = {
                place: worker.ask("time", sides=[side])["seconds"][side] for place, (worker, side) in turns
            }
            blocks.append(margins.Block(taken[0], taken[1], taken[2]))
        return blocks


class _StoppedInB(Stopped):
    pass

"""Checks, times and profiles one call on builds A and B, whatever becomes of their workers."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from buildkit.base.errors import some
from buildkit.binary import names
from buildkit.measure import noise
from buildkit.model.config import CheckConfig
from buildkit.model.replay import Call, CallResult
from buildkit.tune import timing
from buildkit.tune.kernel_index import as_launched, compiled_at_run_time
from buildkit.tune.python_reach import Usage
from buildkit.tune.reach import Ran, Site
from buildkit.tune.sides import NotInA, OpSides, Sides, StoppedInB
from buildkit.tune.worker import Stopped
from buildkit.workers.supervisor import Facts

NOT_REACHED = "the edit does not reach it"
_NOT_TELLING = "its data could not show a kernel wrong, as that of a warm-up"
_NO_MEMORY = "the check has too little memory for it"
_UNSTEADY = "the card's times are unsteady, as when it is busy with other work: the margins are wider"
_RIGHT = ("same", "close")
_RUNS = 3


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


@dataclass
class Judge:
    """The replay of one call."""

    sides: Sides
    call: Call
    data: Path
    check: CheckConfig
    # In a sweep, the call's best change so far.
    to_beat: float | None

    def run(self) -> CallResult:
        """Checks and times the call. Raises LeftOut if it says nothing about the edit."""
        result = self._replay()
        if result.result not in _RIGHT and self.sides.b.loaded:  # B may have written to any memory.
            with contextlib.suppress(Stopped):
                self.sides.b.ask("forget_results")
        return result

    def _replay(self) -> CallResult:
        sides, call, a, b = self.sides, self.call, self.sides.edit.a, self.sides.edit.b
        if not call.is_function and call.op not in b.ops:
            return self._result(result="crash", detail=f"{b.name} has no such op")
        in_a, may_poison = Ran(), True
        while True:
            try:
                sides.place(call, self.data)
            except NotInA as stop:
                raise LeftOut(f"{a.name} cannot replay it: {stop.detail}", ends_workers=True) from None
            except StoppedInB as stop:
                return self._result(result="crash", detail=f"it cannot be imported: {stop.detail}")
            except Stopped as stop:
                cause = _NO_MEMORY if stop.is_for_memory else "the check could not start"
                return self._unproven(f"{cause}: {stop.detail}")
            was_used, sides.b.is_used = sides.b.is_used, True
            try:
                usage_of_a = self._require_reached(in_a)
                facts = self._expect(may_poison=may_poison)
            except Stopped as stop:
                # It calls another op by its name, which a shared process has changed.
                is_renamed = f"{call.op.partition('::')[0]}::" in stop.detail and "schema" in stop.detail
                if isinstance(sides, OpSides) and sides.is_shared and is_renamed:
                    sides.separate("their ops call each other by name")
                    continue
                if stop.is_fatal and may_poison and not isinstance(stop, _StoppedAtOnce):
                    may_poison = False  # It may take an output's values for indices.
                    continue
                cause = _NO_MEMORY if stop.is_for_memory else f"{a.name} cannot replay it"
                if in_a or stop.is_for_memory:
                    return self._unproven(f"{cause}: {stop.detail}")
                raise LeftOut(f"{cause}: {stop.detail}", ends_workers=stop.is_fatal) from None
            try:
                self._require_compiled(is_host_changed=any(isinstance(each, Site) for each in in_a))
                return self._judge(facts, usage_of_a)
            except Stopped as stop:
                if stop.is_for_memory:
                    return self._unproven(f"{_NO_MEMORY}: {stop.detail}")
                # An earlier call may have done the damage: only a fresh process convicts this one.
                if not (stop.is_fatal and was_used) or stop.is_hang:
                    return self._result(result="crash", detail=stop.detail)

    def _require_reached(self, ran: Ran) -> Usage:
        """Leaves the call out if A runs into no code that B has changed: B then does just the same.

        That code joins `ran`. Returns what a function has used of A.
        """
        edit, reach = self.sides.edit, self.sides.edit.reach
        usage = Usage.of(self._call_a(ran))
        if functions := {each for each in ran if isinstance(each, Site)}:
            again = Ran()
            self._call_a(again)
            # What runs only once, as for a static variable, may change any later call.
            reach.is_everywhere |= not functions <= again
        if self.call.is_function and edit.python and edit.python.reaches(usage):
            ran.add(self.call.op)
        elif edit.python and not edit.is_in_a_library:
            raise LeftOut(NOT_REACHED)
        if (reach.has_kernels or reach.left_out) and not (ran or reach.replays_all):
            launched = self.sides.launched_by_a(self.call)
            self._require_none_left_out(launched)
            ran |= reach.among(launched)
        if not (ran or reach.replays_all):
            raise LeftOut(NOT_REACHED)
        return usage

    def _call_a(self, ran: Ran) -> Facts:
        try:
            with self.sides.traced("a", ran):
                return self.sides.ask("a", "call")
        except Stopped as stop:
            raise _StoppedAtOnce(stop.detail, is_fatal=stop.is_fatal) from None

    def _require_compiled(self, *, is_host_changed: bool) -> None:
        """Sees what B launches before its results are believed: an instance that was left out does nothing."""
        if not self.sides.edit.reach.left_out:
            return
        try:
            launched = self.sides.ask("b", "profile")["kernels"]
        except Stopped as stop:
            if is_host_changed and not stop.is_for_memory:
                raise Incomplete(f"{self.call.op} fails, perhaps for an instance that was left out") from None
            raise
        self._require_none_left_out(launched)

    def _require_none_left_out(self, launched: list[str]) -> None:
        edit, kernels = self.sides.edit, self.sides.bench.kernels
        if symbols := edit.reach.left_out_among(launched):
            instances = some(map(names.signature, names.demangle(sorted(symbols))), 2)
            raise Incomplete(f"{self.call.op} launches {instances}, which was left out", symbols)
        # Demanglers differ, so a name that is not found may still be that of an empty kernel.
        families = set(map(names.family, edit.b.left_out))
        for name in (each for each in set(launched) if names.family(each) in families):
            if not any(kernels.find(each, name) for each in (edit.a, edit.b)):
                raise Incomplete(f"which instance the profiler calls {names.signature(name)} is not known")

    def _expect(self, *, may_poison: bool) -> Facts:
        """Has A make the results that B must give. Returns what was learnt about the call."""
        sides, project = self.sides, self.sides.edit.session.project
        table = msgspec.structs.asdict(self.check) | {"folder": str(project.checkout / project.subfolder)}
        file = "" if sides.is_shared else str(sides.a.folder / "expected")
        facts = sides.ask("a", "expect", check=table, may_poison=may_poison, save_to=file)
        return facts | {"file": file, "may_poison": may_poison}

    def _judge(self, facts: Facts, usage_of_a: Usage) -> CallResult:
        sides, call, edit, ran = self.sides, self.call, self.sides.edit, Ran()
        if sides.b.flushes[sides.side("b")] and not sides.a.flushes[sides.side("a")]:
            detail = "loading it has the whole process flush denormals to zero: link it without -ffast-math"
            return self._result(result="wrong", detail=detail)
        with sides.traced("b", ran):
            # First, to see what runs only once.
            usage = Usage.of(sides.ask("b", "call")) if call.is_function else Usage()
            finding = sides.ask("b", "judge", load_from=facts["file"], runs=_RUNS)["finding"]
        if (undeclared := facts["undeclared"]) and not call.is_function:
            edit.warn(f"{call.op} writes to {some(undeclared)}, which its schema does not say: compared too")
        if facts["strays"]:
            edit.warn(
                f"{call.op} of {edit.a.name} writes outside its tensors; those writes are not held against B"
            )
        if finding["result"] == "unproven":
            return self._unproven(finding["detail"])
        if finding["result"] in _RIGHT:
            if not facts["is_telling"]:
                raise LeftOut(_NOT_TELLING)
            old, new = (compiled_at_run_time(each.binaries) for each in (usage_of_a, usage))
            finding |= self._measure(ran, may_poison=facts["may_poison"])
            finding["kernels"] = [*finding.get("kernels", []), *as_launched(old, new)]
            edit.reach.note_judged(ran)
            if call.is_function and edit.python:
                edit.python.note_judged(usage, usage_of_a.opened)
        return self._result(**finding, deterministic=facts["deterministic"])

    def _measure(self, ran: Ran, *, may_poison: bool) -> dict[str, Any]:
        """The fields that timing and profiling add to a result. The changed kernels that B launches join `ran`."""
        sides, call, edit, kernels = self.sides, self.call, self.sides.edit, self.sides.bench.kernels
        on_cpu, cold = all(span.device == "cpu" for span in call.spans), sides.bench.options.cache == "cold"
        can_capture, expected_in = not (on_cpu or cold), ""
        blocks: list[noise.Block] = []
        for may_capture in (True, False) if can_capture else (False,):
            try:
                blocks = timing.take_blocks(sides, self.to_beat, cold=cold, may_capture=may_capture)
                break
            except Stopped as stop:
                if may_capture:  # A failed capture can leave the stream unusable.
                    sides.a.close()
                    sides.b.close()
                # An op that works in place may not bear being repeated. B is at fault only if A bore it.
                elif isinstance(stop, StoppedInB) and not stop.is_for_memory:
                    return {"result": "crash", "detail": f"when it was called repeatedly: {stop.detail}"}
                else:
                    edit.warn(f"{call.op} could not be timed: {stop.detail}")
                sides.place(call, self.data)
                if may_capture:  # The new workers do not know A's results.
                    expected_in = self._expect(may_poison=may_poison)["file"]
        fields = timing.fields_of(blocks, on_cpu=on_cpu, shared=sides.is_shared) if blocks else {}
        if blocks and can_capture and noise.is_unsteady(blocks):
            edit.warn(_UNSTEADY)
        if blocks:  # A kernel that keeps state may go wrong only after many calls.
            later = sides.ask("b", "judge", load_from=expected_in, runs=1)["finding"]
            if later["result"] not in _RIGHT:
                self._require_compiled(is_host_changed=False)
                return {**later, "detail": f"after many calls, {later['detail']}"}
        if not on_cpu or kernels.of(edit.b):
            try:
                launched = sides.ask("b", "profile")["kernels"]
                self._require_none_left_out(launched)
                fields["kernels"] = kernels.launched(edit.a, edit.b, launched)
                ran |= edit.reach.among(launched)
            except Stopped as stop:
                edit.warn(f"the profiler could not say which kernels {call.op} launched: {stop.detail}")
        return fields

    def _result(self, **fields: Any) -> CallResult:
        if fields.get("error", 0) < 0:  # JSON has no infinity.
            fields["error"] = None
        call = self.call
        return CallResult(
            op=call.op, arguments=call.in_words, count=call.count, dummies=call.dummies, **fields
        )

    def _unproven(self, reason: str) -> CallResult:
        return self._result(result="unproven", detail=reason, reason=reason)

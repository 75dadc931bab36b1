"""Builds A and B for one replay: it readies their workers, and gives each call to those of its kind."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from buildkit.base.errors import BuildkitError
from buildkit.model.config import CheckConfig
from buildkit.model.replay import Call, CallResult
from buildkit.tune import reach
from buildkit.tune.judge import Judge, LeftOut
from buildkit.tune.sides import Edit, FunctionSides, OpSides, Sides, Workbench
from buildkit.tune.tracing import Tracer
from buildkit.tune.worker import Stopped

BUSY_PERCENT = 20


class Pair:
    def __init__(self, bench: Workbench, edit: Edit, scratch: Path) -> None:
        self.bench, self.edit, self._scratch = bench, edit, scratch
        self._for_ops, self._for_functions = OpSides(bench, edit), FunctionSides(bench, edit)
        # Those that have been rehearsed or judged.
        self.function_calls: list[Call] = []

    @property
    def processes(self) -> int:
        return 1 if self._for_ops.is_shared and not self._for_functions.b.loaded else 2

    def record_recipe(self, spec: dict[str, Any], sizes: dict[str, Any], folder: Path) -> str:
        """Records the call of a catalogue's recipe. Returns why it could not be, if so."""
        self._for_ops.ops.add(spec["operator"])
        try:
            self._for_ops.load()
            self._for_ops.ask("a", "record_recipe", spec=spec, sizes=sizes, folder=str(folder))
        except Stopped as stop:
            return stop.detail
        return ""

    def rehearse(self, calls: list[Call], data: Path, between_calls: Callable[[], None]) -> set[str]:
        """Runs the calls on A. Returns the profiler's names for its libraries' kernels. One that fails says nothing."""
        self._for_ops.ops, found = {call.op for call in calls if not call.is_function}, set()
        for call in calls:
            between_calls()
            with contextlib.suppress(Stopped):
                if call.is_function:
                    self._for_functions.rehearse(call, data)
                    self.function_calls.append(call)
                else:
                    self._for_ops.place(call, data)
                if not call.is_launcher and self.bench.kernels.of(self.edit.a):
                    found.update(self._sides_for(call).launched_by_a(call))
        return found

    def prepare(self, calls: list[Call]) -> None:
        """Finds what the edit has changed, and loads the libraries that have these calls' ops."""
        edit, kernels = self.edit, self.bench.kernels
        ops = self._for_ops.ops = {call.op for call in calls if not call.is_function}
        edit.has_functions = any(call.is_function for call in calls)
        worker = self._for_functions.a if edit.has_functions and not ops else self._for_ops.a
        card = worker.ask("name_card")["arch"]
        edit.reach = reach.find(edit.session, edit.a, edit.b, kernels, card, follows_files=edit.has_functions)
        if any(edit.reach.sites.values()):
            try:
                edit.tracer = Tracer(self._scratch, edit.session.project.build_env)
            except BuildkitError:
                why = "seeing which functions run takes a C compiler, and `cc` does not work here"
                edit.reach.cannot_follow(why)
        if worker.ask("ask_load").get("utilization", 0) >= BUSY_PERCENT:
            edit.warn("the card is busy with other work, which widens the margins")
        if ops:
            self._for_ops.load()

    def replay(self, call: Call, data: Path, check: CheckConfig, to_beat: float | None) -> CallResult:
        """Has a call judged, unless it is known to end A's worker."""
        key, fatal = self.edit.key_in_a(call), self.bench.fatal
        if key in fatal:
            raise LeftOut(fatal[key], ends_workers=True)
        try:
            result = Judge(self._sides_for(call), call, data, check, to_beat).run()
        except LeftOut as left_out:
            # An op may have met the damage of a B that shared its process.
            if left_out.ends_workers and call.is_function:
                fatal[key] = left_out.reason
            raise
        if call.is_function:
            self.function_calls.append(call)
        return result

    def _sides_for(self, call: Call) -> Sides:
        return self._for_functions if call.is_function else self._for_ops

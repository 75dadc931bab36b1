"""Loads builds side by side and replays calls on them, one JSON line for each step."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import json
import math
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from ops_worker import default_device, healthy, summary, tell

# isort: split
# Only now torch, since the import above has moved standard output out of its way.
import function_replay
import ops_calls
import ops_case
import ops_watch
import recorded_data
import replay_check
import replay_clock
import replay_memory
import replay_reference
import torch
import triton_code
import triton_guesses

if TYPE_CHECKING:
    from buildkit.probes import load as probe
else:
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    probe = importlib.import_module("load")
    sys.path.pop()


class _Captured(Exception):
    """Ends a recipe at its call of the op."""


class Replayer:
    """The builds and the call at hand. Each public method is a request."""

    def __init__(self) -> None:
        self.device = "cpu"
        # For each side: what its ops' namespaces end in, and whether it has denormals flushed to zero.
        self._suffixes: dict[str, str] = {}
        self._flushes: dict[str, bool] = {}
        self._folders: list[str] = []
        self._tracer: Any = None
        self._name = ""
        self._placed: Any = None
        self._clock: Any = None
        self._kept = replay_memory.KeptCalls()
        self._view: Any = None
        self._function: function_replay.Function | None = None

    def start(self, modules: list[str], device: str) -> None:
        tell(step="import")
        for module in modules:
            importlib.import_module(module)
        self.device = device or default_device()
        torch.ones(2).to(ops_case.open_device(self.device)).cpu()

    def ask_load(self) -> None:
        with contextlib.suppress(Exception):  # It takes a vendor's package, which may not be there.
            tell(utilization=getattr(torch, torch.device(self.device).type).utilization())

    def list_free_cards(self, busy: int) -> None:
        """Tells which cards of this model are idle. Without a vendor's package to tell their load, none is."""
        kind = torch.device(self.device).type
        module = getattr(torch, kind)
        name = getattr(module, "get_device_name", lambda *_: _processor())
        tell(model=name(), is_idle=kind == "cpu", others=[])
        with contextlib.suppress(Exception):
            own = module.current_device()
            alike = [number for number in range(module.device_count()) if name(number) == name()]
            idle = [number for number in alike if module.utilization(number) < busy]
            tell(is_idle=own in idle, others=[f"{kind}:{number}" for number in idle if number != own])

    def name_card(self) -> None:
        module = getattr(torch, torch.device(self.device).type)
        card = getattr(module, "get_device_properties", lambda _: None)(self.device)
        amds = getattr(card, "gcnArchName", "").partition(":")[0] if torch.version.hip else ""
        tell(arch=amds or f"sm_{getattr(card, 'major', '')}{getattr(card, 'minor', '')}")

    def trace_to(self, tracer: str, path: str) -> None:
        self._tracer = ctypes.CDLL(tracer)
        self._tracer.buildkit_trace_to(os.fsencode(path))

    def put(self, changes: list[list[Any]]) -> None:
        """Sets breakpoints, or takes them out. Each change is a library, an address and a byte."""
        for library, address, byte in changes:
            self._tracer.buildkit_put(os.fsencode(library), ctypes.c_long(address), byte)

    def load(self, side: str, libraries: list[list[str]], folder: str, shim: str, symbols: list[str]) -> None:
        """Loads a build. With a `shim` its ops get their own namespace, so that others can be loaded too."""
        tell(step="import")
        suffix, before = f"_buildkit{len(self._folders)}" if shim else "", probe.registered_ops()
        if shim:
            ours = ctypes.CDLL(shim, mode=os.RTLD_GLOBAL)
            theirs = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so"))
            for number, symbol in enumerate(symbols):
                real = ctypes.cast(theirs[symbol], ctypes.c_void_p).value
                ctypes.c_void_p.in_dll(ours, f"buildkit_real_{number}").value = real
            (ctypes.c_char * 32).in_dll(ours, "buildkit_suffix").value = suffix.encode()
        torch.set_flush_denormal(False)
        for path, module in libraries:
            ctypes.CDLL(path, mode=os.RTLD_NOW) if shim else probe.load(path, module)
        self._flushes[side] = _flushes_denormals()
        tell(flushes=self._flushes[side])
        self._suffixes[side] = suffix
        new = probe.registered_ops() - before
        tell(ops=[name.replace(f"{suffix}::", "::") for name in new if f"{suffix}::" in name])
        tell(mapped=probe.mapped_files(), is_mixed=any(_points_into(folder, each) for each in self._folders))
        self._folders.append(folder)

    def enter_view(self, variables: dict[str, str], checkout: str, folder: str) -> None:
        self._view = function_replay.View(variables, checkout, folder)

    def list_imports(self) -> None:
        tell(imports=self._view.what_to_import_ahead())

    def import_ahead(self, libraries: list[str], variables: dict[str, str], uses_triton: bool) -> None:
        tell(step="import")
        self._view.import_ahead([*libraries, *["triton_warm_up"] * uses_triton], variables)

    def import_edit(self, modules: list[str], edited: list[str]) -> None:
        tell(step="import")
        self._view.import_edit(modules, edited)

    def place_ahead(self, calls: list[dict[str, Any]], folder: str) -> None:
        """Makes these calls' tensors, and has the device load the kernels that judging them takes."""
        with contextlib.suppress(Exception):  # The replay meets the same error.
            for call in (each for each in calls if self._kept.has_room(each, torch.device(self.device))):
                self.place(call, folder, keep=True)
                replay_check.rehearse(self._placed)

    def import_function(self, call: dict[str, Any], trusted: list[str], edited: list[str], log: str) -> None:
        """Imports the function of the call that is placed. With `edited` files, it tells what has run for that.

        A writes the `log` of its Triton compiles, and B reads it.
        """
        tell(step="import")
        self._view.observer.edited = edited
        with self._view.observer.watching() if edited else contextlib.nullcontext():
            self._function = self._view.function(call, self._placed.arguments, trusted)
        if "triton" in sys.modules and edited:
            triton_code.follow_compiles()
            triton_guesses.guess_from(log, self._view.folder)
        elif "triton" in sys.modules and log:
            triton_guesses.note_compiles(log)
        tell(flushes=_flushes_denormals(), **self._view.used())

    def place(self, call: dict[str, Any], folder: str, keep: bool) -> None:
        """Makes the tensors of a call, which the next requests are about."""
        tell(step="recipe")
        kind = next((span["device"] for span in call["spans"] if span["device"] != "cpu"), "cpu")
        device = ops_case.open_device(self.device if self.device.partition(":")[0] == kind else kind)
        self._name = call["op"]
        self._placed = self._clock = None  # Frees the last call's memory.
        self._placed = self._kept.placed(call, folder, device, keep=keep)

    def forget_results(self) -> None:
        self._kept.forget_results()

    def call(self, side: str) -> None:
        tell(step="call")
        run = functools.partial(replay_check.run, self._op(side), self._placed, guarded=False)
        if self._view:
            self._view.observer.call(run)
            tell(**self._view.used())
        else:
            run()

    def expect(self, side: str, check: dict[str, Any], may_poison: bool, save_to: str) -> None:
        """Learns what A does in the call, unless that is kept. A B in another process reads it from `save_to`."""
        tell(step="call")
        op = self._op(side)
        declared, reference = ops_calls.written_by(op), check["reference"]
        placed, study = self._placed, json.dumps([side, check, may_poison])
        learn = functools.partial(replay_check.expect, declared=declared, placed=placed, check=check)
        if reference:
            placed.study = placed.expected = None  # Frees the old results first.
            with replay_reference.standing_for(
                op, reference, check["folder"], len(placed.arguments)
            ) as truth:
                placed.expected = learn(truth, may_poison=may_poison)
            # A reference gives the values. Where they lie is A's to say.
            placed.expected.reused = replay_check.reused_results(op, placed)
        elif placed.study != study:
            placed.study = placed.expected = None
            placed.expected, placed.study = learn(op, may_poison=may_poison), study
        found = placed.expected
        tell(deterministic=found.is_deterministic, is_telling=found.is_telling, undeclared=found.undeclared)
        tell(strays=found.strays)
        if save_to:
            torch.save(vars(found), save_to)

    def judge(self, side: str, load_from: str, runs: int) -> None:
        tell(step="call")
        if load_from:
            self._placed.expected = replay_check.Expected(**torch.load(load_from, weights_only=True))
        found = replay_check.judge(self._op(side), self._placed, self._placed.expected, runs)
        tell(finding=found._replace(error=found.error if math.isfinite(found.error) else -1)._asdict())

    def warm_up(self, side: str, cold: bool, may_capture: bool, plan: list[Any] | None) -> None:
        """Warms a build up and plans its timing. B keeps to the `plan` that was made for A."""
        tell(step="call")
        self._clock = replay_clock.Clock(self._placed, cold=cold)
        seconds = self._clock.warm_up(self._call(side))
        tell(plan=self._clock.plan(self._call(side), seconds, plan, may_capture=may_capture))

    def time(self, sides: list[str]) -> None:
        tell(step="call")
        tell(seconds=self._clock.block({side: self._call(side) for side in sides}))

    def profile(self, side: str) -> None:
        tell(step="profile")
        # A kernel may work on the host's memory.
        device = self._placed.device if self._placed.device.type != "cpu" else torch.device(self.device)
        self._placed.reset()
        found = ops_watch.profiled(self._call(side), getattr(torch, device.type).synchronize, device)
        tell(kernels=found["kernels"])

    def record_recipe(self, spec: dict[str, Any], side: str, sizes: dict[str, Any], folder: str) -> None:
        """Records the call that a recipe of the catalogue makes."""
        tell(step="recipe")
        device = ops_case.open_device(self.device)
        op, keeper = self._op(side, spec["operator"]), recorded_data.Keeper(folder, sys.maxsize)

        def capture(*args: Any, **kwargs: Any) -> None:
            # Under its own name: here the op has a namespace of its build's.
            call = recorded_data.described(op, args, kwargs)._replace(op=spec["operator"])
            keeper.keep_if_better(os.urandom(8).hex(), call)
            raise _Captured

        chosen = sizes["cpu" if device.type == "cpu" else "other"]
        scope = ops_case.Case({**spec, **chosen, "operator": ""}, device).place("contiguous")
        scope["op"] = capture
        with contextlib.suppress(_Captured):
            scope["run"]()

    def _op(self, side: str, name: str = "") -> Any:
        if self._function:
            return self._function
        torch.set_flush_denormal(self._flushes[side])
        name = name or self._name
        overload = name if "." in name else f"{name}.default"
        return ops_case.find_operator(overload.replace("::", f"{self._suffixes[side]}::"))

    def _call(self, side: str) -> replay_clock.Call:
        if self._function:
            return self._function.bound(self._placed.arguments)
        return functools.partial(self._op(side), **self._placed.arguments)


def _flushes_denormals() -> bool:
    """Whether denormals count as zero. A library that was linked with -ffast-math switches that on as it loads."""
    return not float(sys.float_info.min) / 2


def _processor() -> str:
    with open("/proc/cpuinfo") as stream:
        return next((line.partition(":")[2].strip() for line in stream if line.startswith("model name")), "")


def _points_into(folder: str, other: str) -> bool:
    """Whether the loader has bound a symbol of the libraries in one folder to those in the other."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        rows = [line.split(None, 5) for line in maps]

    def ranges(place: str, access: str) -> list[list[int]]:
        inside = (row for row in rows if len(row) == 6 and row[5].startswith(f"{place}/"))
        return [[int(end, 16) for end in row[0].split("-")] for row in inside if re.match(access, row[1])]

    theirs = ranges(other, "r")
    # The loader writes only to a library's last segments, which follow its code and its constants.
    for start, end in ranges(folder, "r.-")[-2:]:
        words = torch.frombuffer(bytearray(ctypes.string_at(start, end - start)), dtype=torch.int64)
        if any(((words >= low) & (words < high)).any() for low, high in theirs):
            return True
    return False


def main() -> None:
    torch.set_grad_enabled(False)
    replayer = Replayer()
    for line in sys.stdin:
        request = json.loads(line)
        try:
            getattr(replayer, request.pop("do"))(**request)
        except replay_memory.Damaged as error:
            tell(damaged=str(error))
        except ops_calls.Unsupported as error:
            tell(error=str(error), healthy=True)
        except Exception as error:
            tell(error=summary(error), healthy=healthy(replayer.device))
        tell(done=True)


if __name__ == "__main__":
    main()
    os._exit(0)

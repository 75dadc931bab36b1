"""Notes the calls of an extension's ops, inside the user's program.

Everything is on disk as soon as it is known, since a server's workers are killed and do not exit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import ops_calls
import recorded_data
import recorded_graphs
import recorded_times
import torch

if TYPE_CHECKING:  # buildkit imports it too, and mypy allows a file only one name.
    from buildkit.probes.ops import op_names
else:
    import op_names

# Of each op, this many signatures are kept apart. Further ones share a place with those of about their size,
# and in the end all share one. Those in graphs are the ones that a service runs most.
MOST_EXACT, MOST_IN_GRAPHS, MOST_ROUNDED = 32, 256, 64
# After so many calls with the same shapes and scalars, one in this many stands for the rest. It is a prime, so
# that it does not keep step with a model's layers.
_NOTED_IN_FULL, _ONE_IN = 500, 17
_MOST_SHAPES = 10_000
_IN_CAPTURE = "it was seen only in a graph that was never replayed"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect
# A registration lasts as long as its library object.
_libraries: list[Any] = []
_recorders: list[Recorder] = []


@dataclasses.dataclass(eq=False)
class Place:
    """The calls that one kept call stands for."""

    name: str
    # In this process's file of counts.
    row: int
    # The places of its op, with itself.
    siblings: list[Place]
    count: int = 0
    # The calls that came before the data got better, as those of a warm-up do.
    dummies: int = 0
    count_at_last_look: int = 0
    score: list[int] | None = None

    def is_due(self) -> bool:
        """Whether to look at the data again. That waits for the device, so it is done ever more seldom."""
        return self.count > self.count_at_last_look * 9 // 8


class Recorder:
    def __init__(self, wanted: dict[str, Any]) -> None:
        self._folder = wanted["folder"]
        self._data = recorded_data.Keeper(self._folder, wanted["limit"])
        self.times = recorded_times.Times(self._folder, is_wanted=wanted["samples_time"])
        self.graphs = recorded_graphs.Graphs(self._after_replay, self.times)
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._counts: int | None = None
        self._places: dict[Any, Place] = {}
        self._of_op: dict[Any, list[Place]] = {}
        self._taken: Counter[Any] = Counter()

    def note(self, op: Any, args: Any, kwargs: Any, weight: int = 1) -> Callable[[], None] | None:
        """Counts a call `weight` times. If it has looked at the data, it returns a function that forgets that."""
        tensors = list(ops_calls.tensors_in([args, list(kwargs.values())]))
        if any(t.layout == torch.strided and t.untyped_storage().device.type == "meta" for t in tensors):
            return None
        storages: dict[int, tuple[int, int]] = {}
        signature = (_signature(args, storages), _signature(tuple(kwargs.items()), storages))
        in_capture = any(map(_is_capturing, tensors))
        # The program must run as it would have, even on a full disk.
        with contextlib.suppress(OSError):
            with self._lock:
                place = self._place_for(op, signature, in_capture=in_capture)
                is_due = not in_capture and self._count(place, weight)
            # With no lock held: a copy to the host may wait for another rank, or for another thread.
            if in_capture and self.graphs.is_first(place):
                call = recorded_data.described(op, args, kwargs)
                self._data.keep_lacking(place.name, call, _IN_CAPTURE)
                self.graphs.hold(place, call)
            elif is_due:
                forget = self._forgetting(place)
                self._look_at(place, recorded_data.described(op, args, kwargs))
                return forget
        return None

    def _forgetting(self, place: Place) -> Callable[[], None]:
        """A function that puts a place and its kept call back as they are now."""
        restore, before = self._data.undoing(place.name), (place.score, place.count_at_last_look)

        def forget() -> None:
            place.score, place.count_at_last_look = before
            with contextlib.suppress(OSError):
                restore()

        return forget

    def _after_replay(self, place: Place, count: int, call: recorded_data.Call) -> None:
        with contextlib.suppress(OSError):
            with self._lock:
                is_due = self._count(place, count)
            if is_due:
                self._look_at(place, call)

    def _place_for(self, op: Any, signature: Any, *, in_capture: bool) -> Place:
        finest = ("graph", MOST_IN_GRAPHS) if in_capture else ("exact", MOST_EXACT)
        for kind, most in (finest, ("rounded", MOST_ROUNDED), ("rest", 1)):
            key = (op, _rounded(signature), kind) if kind == "rounded" else (op, kind != "rest" and signature)
            if key in self._places:
                break
            if self._taken[op, kind] < most:
                self._taken[op, kind] += 1
                self.times.watch_next()
                # Every process must come to the same name.
                text = repr((op.name(), getattr(op, "inside", ""), key[1:]))
                name = hashlib.sha256(text.encode()).hexdigest()[:16]
                self._places[key] = Place(name, len(self._places), self._of_op.setdefault(op, []))
                self._of_op[op].append(self._places[key])
                break
        return self._places[key]

    def _count(self, place: Place, more: int) -> bool:
        """Counts more calls, and returns whether it is time to look at the data."""
        if self._counts is None:
            self._counts = os.open(f"{self._folder}/counts/{os.urandom(6).hex()}", os.O_WRONLY | os.O_CREAT)
        place.count += more
        row = b"%s %14d %14d \n" % (place.name.encode(), place.count, place.dummies)
        os.pwrite(self._counts, row, len(row) * place.row)
        return place.is_due()

    def _look_at(self, place: Place, call: recorded_data.Call) -> None:
        """Keeps the call if its data could show more than that of the one that is kept."""
        with self.times.span(recorded_times.RECORDING):
            score = self._data.keep_if_better(place.name, call)
        with self._lock:
            duller = [other for other in place.siblings if other.score and score[:1] > other.score[:1]]
            if duller:
                self.times.end_warm_up()
            if place.score and score[:2] > place.score[:2]:
                place.dummies = place.count_at_last_look
                self._count(place, 0)
            # A warm-up may have sizes that real traffic never has.
            for other in duller:
                if not other.dummies:
                    other.dummies = other.count - (other is place)
                    self._count(other, 0)
            place.score, place.count_at_last_look = max(score, place.score or score), place.count


def _rounded(part: Any) -> Any:
    """A signature with each number as its order of magnitude, and whether it is a multiple of 8."""
    if isinstance(part, tuple):
        return tuple(map(_rounded, part))
    if type(part) is int:
        return part.bit_length(), part < 0, part % 8 == 0
    if isinstance(part, Float) and math.isfinite(float(part)):
        return math.frexp(float(part))[1]
    return part


class Float(str):
    """A scalar, as text: NaN does not equal itself, and 1.0 equals 1."""


def _signature(value: Any, storages: dict[int, tuple[int, int]]) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_signature(item, storages) for item in value)
    if not isinstance(value, torch.Tensor):
        if type(value) in (int, float):
            return value if type(value) is int else Float(value)
        plain = value is None or isinstance(value, (int, float, complex, str, torch.dtype))
        return repr(value) if plain else type(value).__name__
    if value.layout != torch.strided or value.is_nested:
        return str(value.layout)
    storage, start = value.untyped_storage(), value.storage_offset() * value.element_size()
    number, first = storages.setdefault(storage._cdata, (len(storages), start))
    position = number, start - first, start % 16
    return (
        tuple(value.shape),
        value.stride(),
        value.dtype,
        value.device.type,
        value.requires_grad,
        *position,
    )


def _is_capturing(tensor: Any) -> bool:
    return bool(getattr(getattr(torch, tensor.device.type, None), "is_current_stream_capturing", bool)())


def _spy_on(name: str, recorder: Recorder) -> None:
    """Registers a kernel in front of an op's own, which notes each call and passes it on."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")

    counts: dict[Any, int] = {}
    # `redispatch` is Python around this, and a service makes thousands of calls for each request.
    redispatch = op._handle.redispatch_boxed if hasattr(op, "_handle") else op.redispatch

    def note(args: Any, kwargs: Any) -> None:
        weight = 1
        if not (kwargs or recorder.graphs.capturing):
            try:
                key = tuple([each.shape if isinstance(each, torch.Tensor) else each for each in args])
                count = counts[key] = counts.get(key, 0) + 1
            except (TypeError, RuntimeError):  # A list, or a tensor with no shape.
                count = 0
            if count > _NOTED_IN_FULL:
                if count % _ONE_IN:
                    return
                weight = _ONE_IN
            elif len(counts) > _MOST_SHAPES:
                counts.clear()
        recorder.note(op, args, kwargs, weight)

    def before_the_kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(args, kwargs)
        return recorder.times.run(name, redispatch, (keyset.remove(_BACKEND_SELECT), *args), kwargs)

    def before_autograd(*args: Any, **kwargs: Any) -> Any:
        note(args, kwargs)
        return recorder.times.run(name, op._op_dk, (_COMPOSITE, *args), kwargs)

    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not has_kernel(name, "BackendSelect"):
        library.impl(rest, before_the_kernel, "BackendSelect", with_keyset=True)
    # A function that is registered for no device in particular runs before the dispatcher gets that far.
    for device in ("CPU", "CUDA", "PrivateUse1") if has_kernel(name, _COMPOSITE) else ():
        if not any(has_kernel(name, key) for key in (device, "Autograd", f"Autograd{device}")):
            library.impl(rest, before_autograd, f"Autograd{device}")


def recorder_for(wanted: dict[str, Any]) -> Recorder:
    """This process's one recorder."""
    _recorders[:] = _recorders or [Recorder(wanted)]
    return _recorders[0]


def is_wanted(name: str, wanted: dict[str, Any]) -> bool:
    return name in wanted["functions"] or op_names.matches(name, wanted["ops"] or ["*"])


def note_loaded(path: str, names: list[str], wanted: dict[str, Any]) -> None:
    """Notes what a library offers, for the message if nothing is called."""
    with contextlib.suppress(OSError), open(f"{wanted['folder']}/loaded", "a") as loaded:
        loaded.write(json.dumps([path, names]) + "\n")


@contextlib.contextmanager
def spying_on_new_ops(path: str, wanted: dict[str, Any]) -> Iterator[None]:
    before = set(torch._C._dispatch_get_all_op_names())
    recorder = recorder_for(wanted)  # Now, so that it sees every graph that is captured.
    yield
    new = sorted(set(torch._C._dispatch_get_all_op_names()) - before)
    note_loaded(path, new, wanted)
    for name in new:
        if is_wanted(name, wanted):
            _spy_on(name, recorder)

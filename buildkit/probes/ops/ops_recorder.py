"""Notes the calls of an extension's ops, inside the user's program.

Everything is on disk as soon as it is known, since a server's workers are killed and do not exit.
"""

from __future__ import annotations

import contextlib
import fcntl
import fnmatch
import hashlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from buildkit.probes.ops import ops_calls
else:
    import ops_calls

MOST_SIGNATURES = 1000
IN_CAPTURE = "it was seen only while a graph was captured, when there is no data"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# A registration lasts as long as its library object.
_libraries: list[Any] = []


class Recorder:
    def __init__(self, wanted: dict[str, Any]) -> None:
        self._folder, self._limit = wanted["folder"], wanted["limit"]
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._counts: int | None = None
        # Per signature: its name, its row in this process's file of counts, its count, and whether it is settled.
        self._seen: dict[Any, list[Any]] = {}

    def note(self, op: Any, args: Any, kwargs: Any) -> None:
        storages: dict[int, tuple[int, int]] = {}
        signature = (op, _signature(args, storages), _signature(tuple(kwargs.items()), storages))
        tensors = list(ops_calls.tensors_in([args, list(kwargs.values())]))
        if any(
            tensor.layout == torch.strided and tensor.untyped_storage().device.type == "meta"
            for tensor in tensors
        ):
            return
        with self._lock:
            if signature not in self._seen:
                if len(self._seen) == MOST_SIGNATURES:
                    open(f"{self._folder}/too-many", "wb").close()
                    return
                name = hashlib.sha256(repr((op.name(), signature[1:])).encode()).hexdigest()[:16]
                self._seen[signature] = [name, len(self._seen), 0, False]
            name, row, count, is_settled = entry = self._seen[signature]
            if self._counts is None:
                self._counts = os.open(
                    f"{self._folder}/counts/{os.urandom(6).hex()}", os.O_WRONLY | os.O_CREAT
                )
            entry[2] += 1
            os.pwrite(self._counts, b"%s %14d\n" % (name.encode(), count + 1), 32 * row)
            if not is_settled:
                entry[3] = self.keep(name, op, args, kwargs, in_capture=any(map(_is_capturing, tensors)))

    def keep(self, name: str, op: Any, args: Any, kwargs: Any, *, in_capture: bool = False) -> bool:
        """False if a later call of this signature may still bring its data."""
        path = f"{self._folder}/calls/{name}.json"
        with open(f"{self._folder}/lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError), open(path) as stream:
                if json.load(stream)["lacks"] != IN_CAPTURE:
                    return True
            call: dict[str, Any] = {"op": op.name(), "arguments": {}, "spans": [], "time": time.time()}
            try:
                call["arguments"], spans = ops_calls.describe(op._schema, args, kwargs)
                call["spans"] = list(map(ops_calls.span_entry, spans))
                call["lacks"] = IN_CAPTURE if in_capture else self._over_limit(spans)
                for number, span in enumerate(() if call["lacks"] else spans):
                    call["spans"][number]["file"] = ops_calls.save(span, f"{self._folder}/data")
            except (ops_calls.Unsupported, OSError, RuntimeError) as error:
                call["lacks"] = str(error).partition("\n")[0]
            with open(f"{path}.part", "w") as stream:
                json.dump(call, stream)
            os.replace(f"{path}.part", path)
        return bool(call["lacks"] != IN_CAPTURE)

    def _over_limit(self, spans: list[ops_calls.Span]) -> str:
        used = sum(entry.stat().st_size for entry in os.scandir(f"{self._folder}/data"))
        size = sum(span.end - span.start for span in spans)
        if used + size <= self._limit:
            return ""
        return (
            f"its {size / 1e9:.3g} GB would pass the limit of {self._limit / 1e9:g} GB (see --limit and --op)"
        )


def _signature(value: Any, storages: dict[int, tuple[int, int]]) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_signature(item, storages) for item in value)
    if not isinstance(value, torch.Tensor):
        plain = value is None or isinstance(value, (int, float, complex, str, torch.dtype))
        return repr(value) if plain else type(value).__name__
    if value.layout != torch.strided or value.is_nested:
        return str(value.layout)
    storage, start = value.untyped_storage(), value.storage_offset() * value.element_size()
    number, first = storages.setdefault(storage._cdata, (len(storages), start))
    return (
        tuple(value.shape),
        value.stride(),
        value.dtype,
        value.device.type,
        number,
        start - first,
        start % 16,
    )


def _is_capturing(tensor: Any) -> bool:
    return bool(getattr(getattr(torch, tensor.device.type, None), "is_current_stream_capturing", bool)())


def _spy_on(name: str, recorder: Recorder) -> None:
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")

    def note(args: Any, kwargs: Any) -> None:
        # The program must run as it would have, even on a full disk.
        with contextlib.suppress(OSError):
            recorder.note(op, args, kwargs)

    def before_the_kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(args, kwargs)
        return op.redispatch(keyset.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    def before_autograd(*args: Any, **kwargs: Any) -> Any:
        note(args, kwargs)
        return op._op_dk(_COMPOSITE, *args, **kwargs)

    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not has_kernel(name, "BackendSelect"):
        library.impl(rest, before_the_kernel, "BackendSelect", with_keyset=True)
    # A function that is registered for no device in particular runs before the dispatcher gets that far.
    for device in ("CPU", "CUDA", "PrivateUse1") if has_kernel(name, _COMPOSITE) else ():
        if not any(has_kernel(name, key) for key in (device, "Autograd", f"Autograd{device}")):
            library.impl(rest, before_autograd, f"Autograd{device}")


_recorders: list[Recorder] = []


@contextlib.contextmanager
def spying_on_new_ops(path: str, wanted: dict[str, Any]) -> Iterator[None]:
    before = set(torch._C._dispatch_get_all_op_names())
    yield
    new = sorted(set(torch._C._dispatch_get_all_op_names()) - before)
    if not os.path.isdir(wanted["folder"]):  # This process has outlived the recording.
        return
    with open(f"{wanted['folder']}/loaded", "a") as loaded:
        loaded.write(json.dumps([path, new]) + "\n")
    _recorders[:] = _recorders or [Recorder(wanted)]
    for name in new:
        forms = (
            name,
            name.partition("::")[2],
            name.partition("::")[2].partition(".")[0],
            name.partition(".")[0],
        )
        if any(fnmatch.fnmatchcase(form, pattern) for form in forms for pattern in wanted["ops"] or ["*"]):
            _spy_on(name, _recorders[0])

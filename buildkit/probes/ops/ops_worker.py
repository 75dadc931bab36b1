"""Runs the operators that it is sent, one JSON line each, and reports facts as it learns them.

Each step is announced before it starts, so that a crash or a hang can be put down to it.
"""

from __future__ import annotations

import faulthandler
import gc
import json
import os
import platform
import resource
import sys
import warnings
from typing import Any

# Kernels and vendor libraries print; only this copy of standard output carries the answers.
_answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
os.register_at_fork(after_in_child=_answers.close)  # Or a child would hide this process's death.
gc.disable()  # It would take a fifth of the time that importing torch does.

import ops_calls  # noqa: E402
import ops_case  # noqa: E402
import ops_watch  # noqa: E402
import torch  # noqa: E402
import triton_code  # noqa: E402

gc.freeze()
gc.enable()
# A kernel that crashes leaves its Python traceback, and no core file.
faulthandler.enable()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def tell(**facts: Any) -> None:
    print(json.dumps(facts), file=_answers, flush=True)


def summary(error: BaseException) -> str:
    text = triton_code.complaint(error) or str(error)
    first = text.strip().partition("\n")[0].partition(" This could be because")[0]
    return f"{type(error).__name__}: {first[:400]}"


def default_device() -> str:
    for name in (torch._C._get_privateuse1_backend_name(), "cuda", "xpu"):
        if getattr(getattr(torch, name, None), "is_available", bool)():
            return str(name)
    return "cpu"


def describe(device: Any) -> dict[str, Any]:
    module: Any = getattr(torch, device.type, None)
    cards = []
    for index in range(getattr(module, "device_count", lambda: 1)()):
        card = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
        cards.append({"name": getattr(card, "name", device.type), "memory": getattr(card, "total_memory", 0)})
    dist = torch.distributed
    backends = dist.Backend.default_device_backend_map if dist.is_available() else {}
    return {
        "device": device.type if not device.index else str(device),
        "key": torch._C._dispatch_key_for_device(device.type),
        "cards": cards,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "backend": backends.get(device.type, ""),
    }


def load_namespace(modules: list[str]) -> dict[str, Any]:
    """Loads the modules that are installed. Only one that is there and does not load is an error."""
    loaded, errors = [], []
    for module in modules:
        try:
            ops_case.load(module)
            # As a file, an extension loads without its package, which a vendor may not have.
            file = getattr(sys.modules.get(module), "__file__", None) or ""
            loaded.append(file if file.endswith(".so") else module)
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")):
                errors.append(f"{module}: {summary(error)}")
    return {"loaded": loaded, "import_error": "; ".join(errors)}


def fresh_bytes(value: Any, inputs: list[Any]) -> int:
    given = {tensor.untyped_storage()._cdata for tensor in inputs}
    return sum(t.nbytes for t in ops_calls.tensors_in(value) if t.untyped_storage()._cdata not in given)


def attempt(case: ops_case.Case, layout: str) -> tuple[dict[str, Any], Any] | None:
    """Runs one layout; returns its scope and value if the result is right."""
    tell(step=layout)
    try:
        scope = case.place(layout)
        tell(**{f"{layout}_inputs": case.describe(scope)})
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            value = scope["run"]()
        case.synchronize()
        tell(step=layout)  # A sign of life: a slow operator is no hang.
        problem = case.mismatch(scope, value)
        seconds = None if problem else ops_case.best_time(case, scope)
    except Exception as error:
        missing = isinstance(error, NotImplementedError) or "not currently implemented" in str(error)
        detail = summary(error).removeprefix("NotImplementedError: ")
        tell(**{layout: {"status": "missing" if missing else "error", "detail": detail}})
        return None
    tell(**{layout: {"status": "wrong" if problem else "right", "detail": problem, "seconds": seconds}})
    return None if problem else (scope, value)


def profile(case: ops_case.Case, scope: dict[str, Any], value: Any) -> dict[str, Any]:
    facts = ops_watch.profiled(scope["run"], case.synchronize, case.device)
    held = facts.pop("held")
    results = fresh_bytes(value, [scope[name] for name in case.inputs])
    return {**facts, "scratch": None if held is None else max(0, held - results)}


def measure(case: ops_case.Case, scope: dict[str, Any], value: Any, key: str) -> None:
    spec, inputs = case.spec, [scope[name] for name in case.inputs]
    tell(step="recipe")
    moved = sum(tensor.nbytes for tensor in inputs) + fresh_bytes(value, inputs)
    tell(bytes=float(eval(spec["bytes"] or str(moved), scope)), flops=float(eval(spec["flops"], scope)))
    tell(step="dispatch")
    tell(**ops_watch.dispatched(scope["run"], key))
    if spec["profile"] and not spec["group"]:
        tell(step="profile")
        tell(**profile(case, scope, value))
        if spec["grows"]:
            sizes = {**spec["sizes"], spec["grows"]: max(1, spec["sizes"][spec["grows"]] // 2)}
            half = ops_case.Case({**spec, "sizes": sizes}, case.device)
            scope = half.place("contiguous")
            tell(half_scratch=profile(half, scope, scope["run"]())["scratch"])


def examine(spec: dict[str, Any], device: Any, key: str, rank: int, ranks: int) -> None:
    tell(step="import")
    tell(**load_namespace(spec["modules"]))
    tag = ops_watch.registration(spec["operator"], key) if spec["operator"] else "kernel"
    tell(registration=tag)
    if tag == "undefined" or not spec["call"]:
        return
    tell(step="recipe")
    case = ops_case.Case(spec, device, rank, ranks)
    case.expected()
    if worked := attempt(case, "contiguous"):
        try:
            measure(case, *worked, key)
        except Exception as error:
            tell(unmeasured=summary(error))
    del worked
    if spec["strided"] and healthy(device):
        attempt(case, "strided")


def healthy(device: Any) -> bool:
    """Whether the device still works: after an illegal access, it refuses all for the rest of the process."""
    try:
        return bool(torch.ones(2).to(device).cpu().sum() == 2)
    except Exception:
        return False


def main() -> None:
    start = json.loads(sys.stdin.readline())
    rank, ranks = start["rank"], start["ranks"]
    try:
        for module in start["modules"]:
            ops_case.load(module)
        device = ops_case.open_device(start["device"] or default_device(), rank)
        torch.ones(2).to(device).cpu()
        machine = describe(device)
        if start["backend"]:
            ops_case.join_group(start["backend"], start["store"], rank, ranks)
    except Exception as error:
        tell(error=summary(error), done=True)
        return
    tell(machine=machine, done=True)
    gc.freeze()
    for line in sys.stdin:
        try:
            examine(json.loads(line), device, machine["key"], rank, ranks)
        except Exception as error:
            tell(error=summary(error))
        gc.collect()  # A case's tensors are held in cycles.
        tell(healthy=healthy(device), done=True)


if __name__ == "__main__":
    main()
    # Tearing down a device or a group that an operator has broken can hang.
    os._exit(0)

"""Learns from build A what a call should do, and holds build B against that."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from buildkit.probes.ops import ops_case
    from buildkit.probes.ops import replay_memory as memory
else:
    import ops_case
    import replay_memory as memory

RUNS = 3
# A kernel that is not deterministic may differ from A by this many times what A differs from itself.
LEEWAY = 4
_TOLERANCES = {**ops_case.TOLERANCES, "float64": 1e-7, "float8_e4m3": 0.13, "float8_e5m2": 0.26}
_ORDER = ["same", "close", "wrong", "stray"]


class Finding(NamedTuple):
    result: str = "same"
    error: float = 0.0
    detail: str = ""
    shape: list[int] | None = None


class Run(NamedTuple):
    returned: dict[str, Any]
    overrun: str


def run(op: Any, placed: memory.Placed, *, guarded: bool) -> Run:
    placed.reset()
    torch.default_generator.manual_seed(0)
    module = getattr(torch, placed.device.type, None)
    getattr(module, "manual_seed", int)(0)
    allocations = memory.GuardedAllocations()
    if guarded:
        # Straight to the kernel, so that the mode sees what the op does, and not the op.
        key = torch._C._parse_dispatch_key(torch._C._dispatch_key_for_device(placed.device.type))
        with allocations:
            value = op.redispatch(torch._C.DispatchKeySet(key), **placed.arguments)
    else:
        value = op(**placed.arguments)
    getattr(module, "synchronize", int)()
    returned = {
        name: each.clone() if torch.is_tensor(each) else each for name, each in _flat("the result", value)
    }
    return Run(returned, allocations.overrun())


def _flat(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (list, tuple)):
        return [pair for number, item in enumerate(value) for pair in _flat(f"{name}[{number}]", item)]
    return (
        []
        if value is None
        else [(name, torch.tensor(value, dtype=torch.float64) if type(value) is float else value)]
    )


def expect(op: Any, placed: memory.Placed, *, may_poison: bool) -> dict[str, Any]:
    """Tensors and plain values, so that it can be handed to another process."""
    try:
        guarded, first = True, run(op, placed, guarded=True)
    except RuntimeError:  # It may resize what it has allocated.
        guarded, first = False, run(op, placed, guarded=False)
    declared = {each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write}
    written = [view for view in placed.views if view.argument in declared]
    changed = _changed(placed, written)
    undeclared = [view for view in placed.views if view.bytes_in(changed).any()]
    written += undeclared
    outputs = _outputs(first, written, placed)
    spread = dict.fromkeys(outputs, 0.0)
    for _ in range(RUNS - 1):
        for name, again in _outputs(run(op, placed, guarded=guarded), written, placed).items():
            if name in outputs and (found := _compare(name, again, outputs[name], 0)).result != "same":
                spread[name] = max(spread[name], found.error, 1e-30)
    expected = {
        "guarded": guarded,
        "written": [view.name for view in written],
        "poisoned": [],
        "spread": spread,
    }
    expected |= {
        "outputs": outputs,
        "undeclared": [view.name for view in undeclared],
        "overrun": first.overrun,
    }
    expected["strays"] = [flags if flags.any() else None for flags in _changed(placed, written)]
    for view in written if may_poison else ():
        _try_poison(op, placed, view, written, expected)
    return expected


def _try_poison(
    op: Any, placed: memory.Placed, view: memory.View, written: list[memory.View], expected: dict[str, Any]
) -> None:
    """A schema does not say whether an output is read as well. If it is, poison changes what A gives."""
    before = [each.clone() if number == view.buffer else each for number, each in enumerate(placed.start)]
    view.bytes_in(placed.start).fill_(memory.POISON)
    try:
        outputs = _outputs(run(op, placed, guarded=expected["guarded"]), written, placed)
    except RuntimeError:
        outputs = {}
    if outputs.keys() == expected["outputs"].keys():
        # Where A writes nothing, the poison stays.
        kept = (view.bytes_in(placed.buffers) == memory.POISON).all(-1, keepdim=True)
        view.bytes_in(placed.buffers).copy_(
            torch.where(kept, view.bytes_in(before), view.bytes_in(placed.buffers))
        )
        restored = outputs | {each.name: each.of(placed.buffers) for each in written}
        if not kept.all() and _worst(restored, expected).result in ("same", "close"):
            expected["poisoned"].append(view.name)
            expected["outputs"] = outputs
            return
    placed.start = before


def judge(op: Any, placed: memory.Placed, expected: dict[str, Any]) -> Finding:
    """The worst of several runs, since a race need not show in each."""
    for view in placed.views:
        if view.name in expected["poisoned"]:
            view.bytes_in(placed.start).fill_(memory.POISON)
    written, worst = [view for view in placed.views if view.name in expected["written"]], Finding()
    for _ in range(RUNS):
        done = run(op, placed, guarded=expected["guarded"])
        if stray := _stray(placed, written, expected["strays"]):
            return stray
        if done.overrun and not expected["overrun"]:
            return Finding("stray", detail=done.overrun)
        worst = max(worst, _worst(_outputs(done, written, placed), expected), key=_badness)
        if worst.result == "wrong":
            break
    return worst


def _outputs(done: Run, written: list[memory.View], placed: memory.Placed) -> dict[str, Any]:
    return {view.name: view.of(placed.buffers).clone() for view in written} | done.returned


def _changed(placed: memory.Placed, written: list[memory.View]) -> list[Any]:
    """A flag for each byte that has changed outside these tensors."""
    flags = [buffer != placed.start[number] for number, buffer in enumerate(placed.buffers)]
    for view in written:
        view.bytes_in(flags).fill_(False)
    return flags


def _stray(placed: memory.Placed, written: list[memory.View], known: list[Any]) -> Finding | None:
    """`known` are the bytes that A changes as well."""
    changed = _changed(placed, written)
    for number, flags in enumerate(changed):
        if known[number] is not None:
            flags &= ~known[number]
        if not flags.any():
            continue
        views, at = [view for view in placed.views if view.buffer == number], int(flags.byte().argmax())
        if hit := next((view for view in views if view.bytes_in(changed).any()), None):
            index = _first(hit.bytes_in(changed).any(-1))
            return Finding("stray", detail=f"it changed its input {hit.name} at {index}", shape=hit.shape)
        near = min(views, key=lambda view: max(view.offset - at, at - view.end + 1, 0))
        size, place = near.dtype.itemsize, f"between the rows of {near.name}"
        if at >= near.end:
            place = f"past the end of {near.name}, at end+{(at - near.end) // size}"
        elif at < near.offset:
            place = f"before the start of {near.name}, at start-{math.ceil((near.offset - at) / size)}"
        return Finding("stray", detail=f"it wrote {place}", shape=near.shape)
    return None


def _badness(finding: Finding) -> tuple[int, float]:
    return _ORDER.index(finding.result), finding.error


def _worst(outputs: dict[str, Any], expected: dict[str, Any]) -> Finding:
    wanted = expected["outputs"]
    if outputs.keys() != wanted.keys():
        return Finding("wrong", math.inf, f"it gives {len(outputs)} outputs, not {len(wanted)}")
    found = (_compare(name, outputs[name], wanted[name], expected["spread"][name]) for name in wanted)
    return max(found, key=_badness, default=Finding())


def _compare(name: str, got: Any, want: Any, spread: float) -> Finding:
    """The error is relative to each value plus its row's typical size, as in the operator checklist."""
    if not (torch.is_tensor(got) and torch.is_tensor(want)):
        is_same = type(got) is type(want) and got == want
        return Finding() if is_same else Finding("wrong", math.inf, f"{name} is {got!r}, not {want!r}")
    shape = list(want.shape)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        found, wanted = (f"{tuple(each.shape)} {each.dtype}" for each in (got, want))
        return Finding("wrong", math.inf, f"{name} is {found}, not {wanted}", shape)
    if torch.equal(*(each.reshape(-1).contiguous().view(torch.uint8) for each in (got, want))):
        return Finding()
    got, want = (
        torch.view_as_real(each) if each.is_complex() else torch.atleast_1d(each) for each in (got, want)
    )
    dtype = str(want.dtype).removeprefix("torch.")
    tolerance = next((value for known, value in _TOLERANCES.items() if dtype.startswith(known)), 0)
    is_exact = not tolerance and not spread
    unequal = got != want if is_exact and not want.is_floating_point() else None
    wider = torch.float32 if tolerance and dtype != "float64" else torch.float64
    got, want = got.to(wider), want.to(wider)
    errors = (got - want).abs_() / ops_case.scale(want.nan_to_num(0, 0, 0))
    errors = errors.nan_to_num_(math.inf, math.inf).masked_fill_(
        (got == want) | (got.isnan() & want.isnan()), 0
    )
    # What is not finite is wrong, however much A differs from itself.
    allowed = max(tolerance, min(LEEWAY * spread, 1e30))
    bad, error = errors > allowed if unequal is None else unequal, float(errors.max())
    if not bad.any():
        return Finding("close", error)
    index = _first(bad)
    values = f"{name}{index} is {float(got[tuple(index)]):.6g}, not {float(want[tuple(index)]):.6g}"
    return Finding("wrong", error, f"{values}; {int(bad.sum())} of {bad.numel()} values differ", shape)


def _first(flags: Any) -> list[int]:
    position, index = int(flags.flatten().byte().argmax()), []
    for size in reversed(flags.shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return index[::-1]

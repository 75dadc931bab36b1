"""Learns from build A what a call should do, and holds build B against that.

It takes three times the call's bytes: its tensors as recorded, as the op leaves them, and as A left them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ops_calls
import replay_judge as judging
import replay_memory as memory
import torch
from function_replay import Function
from replay_judge import Finding, Leeway

RUNS = 3
# A kernel that is not deterministic may differ from A by this many times what A differs from itself.
LEEWAY = 4
# With more tolerance than this, zeros would nearly pass.
_MOST_NOISE = 0.3
# An error that no rounding comes near.
_PLAINLY = 0.3
# In each type, a large number and a large negative one. POISON itself is a NaN, which `fmax` passes over.
_TRIAL_POISONS = (0x7B, 0xFB, memory.POISON)


class Run(NamedTuple):
    returned: dict[str, Any]
    # How it wrote outside a tensor that it allocated, if it did.
    overrun: str


@dataclasses.dataclass
class Expected:
    """What A does in a call, as tensors and plain values that another process can load. Views go by name."""

    guarded: bool
    written: list[str]
    undeclared: list[str]
    scratch: list[str]
    # By their numbers, the buffers that A changes, as it leaves them.
    buffers: dict[int, Any]
    returned: dict[str, Any]
    overrun: str
    strays: bool = False
    leeway: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_deterministic: bool = True
    poisoned: list[str] = dataclasses.field(default_factory=list)
    # The outputs that change with the inputs' values.
    responsive: list[str] = dataclasses.field(default_factory=list)
    # The results that are not new memory in each call.
    reused: list[str] = dataclasses.field(default_factory=list)
    # Whether the data could show a kernel wrong; and why A's results can be no standard, if so.
    is_telling: bool = True
    unproven: str = ""


def run(op: Any, placed: memory.Placed, *, guarded: bool, before: Callable[[], None] = lambda: None) -> Run:
    """Calls the op once on the recorded bytes, which `before` may change. What it allocates may be `guarded`."""
    placed.reset()
    before()
    torch.default_generator.manual_seed(0)
    module = getattr(torch, placed.device.type, None)
    getattr(module, "manual_seed", int)(0)
    if guarded and hasattr(op, "redispatch"):
        # Straight to the kernel, so that the mode sees what the op does, and not the op.
        key = torch._C._parse_dispatch_key(torch._C._dispatch_key_for_device(placed.device.type))
        op = functools.partial(op.redispatch, torch._C.DispatchKeySet(key))
    allocations = memory.GuardedAllocations()
    with allocations if guarded else contextlib.nullcontext():
        value = op(**placed.arguments)
    getattr(module, "synchronize", int)()
    return Run({name: placed.apart(each) for name, each in _flat("the result", value)}, allocations.overrun())


def _flat(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):  # A function's results have their names.
        return [pair for own, item in value.items() for pair in _flat(own, item)]
    if isinstance(value, (list, tuple)):
        return [pair for number, item in enumerate(value) for pair in _flat(f"{name}[{number}]", item)]
    if value is None:
        return []
    return [(name, torch.tensor(value, dtype=torch.float64) if type(value) is float else value)]


def expect(
    op: Any, declared: set[str], placed: memory.Placed, check: dict[str, Any], *, may_poison: bool
) -> Expected:
    """Studies A on one call. The schema says that `declared` are written; `check` is the op's config."""
    is_function = isinstance(op, Function)
    guarded = is_function or hasattr(op, "redispatch")
    try:
        first = run(op, placed, guarded=guarded)
    except RuntimeError:  # It may resize what it has allocated.
        guarded, first = False, run(op, placed, guarded=False)
    changed = [n for n, buffer in enumerate(placed.buffers) if not judging.are_equal(buffer, placed.start[n])]
    buffers = {number: placed.buffers[number].clone() for number in changed}
    scratch = [view for view in placed.views if view.argument in check["scratch"]]
    written = [view for view in placed.views if view.argument in declared and view not in scratch]
    placed.put_back([*written, *scratch])
    undeclared = [v for v in placed.views if not judging.are_equal(v.of(placed.buffers), v.of(placed.start))]
    placed.put_back(undeclared)
    expected = Expected(
        guarded=guarded,
        written=[view.name for view in (*written, *undeclared)],
        undeclared=[view.name for view in undeclared],
        scratch=[view.name for view in scratch],
        buffers=buffers,
        returned=first.returned,
        overrun=first.overrun,
    )
    expected.strays = bool(first.overrun) or not all(map(judging.are_equal, placed.buffers, placed.start))

    expected.reused = reused_results(op, placed) if first.returned else []
    if is_function and may_poison:
        expected.written += _rewritten(op, placed, expected)
    _study_the_data(placed, expected, check["tolerance"], is_function=is_function)
    _study_the_noise(op, placed, expected)
    if may_poison and not expected.unproven:
        # A function may check that its inputs add up.
        with contextlib.suppress(Exception) if is_function else contextlib.nullcontext():
            findings = _with_altered_inputs(op, placed, expected)
            expected.responsive = [
                name for name, found in findings.items() if name and found.error > _PLAINLY
            ]
        for view in _views(placed, expected.written):
            _try_poison(op, placed, view, expected)
    return expected


def reused_results(op: Any, placed: memory.Placed) -> list[str]:
    """The results that two calls give in the same memory, such as an argument or a buffer that the op keeps."""

    def results() -> dict[str, Any]:
        placed.reset()
        flat = _flat("the result", op(**placed.arguments))
        tensors = {name: each for name, each in flat if torch.is_tensor(each)}
        return {name: each for name, each in tensors.items() if each.layout == torch.strided and each.numel()}

    first, second = results(), results()
    return [name for name in first if name in second and first[name].data_ptr() == second[name].data_ptr()]


def _rewritten(op: Any, placed: memory.Placed, expected: Expected) -> list[str]:
    """The outputs that held their result already. With no schema, only clearing an argument shows that."""
    found = []
    for view in placed.views:
        if view.name not in (*expected.written, *expected.scratch) and 0 not in view.strides:
            cleared = view.bytes_in(placed.buffers)
            with contextlib.suppress(Exception):  # Zeros may be no valid input.
                run(op, placed, guarded=False, before=cleared.zero_)
                # Memory that it shares with an output is no output by that.
                is_shared = any(each.buffer == view.buffer for each in _views(placed, expected.written))
                found += [view.name] if cleared.any() and not is_shared else []
    return found


def _study_the_data(
    placed: memory.Placed, expected: Expected, tolerance: float | None, *, is_function: bool
) -> None:
    """Gives each output its leeway, and decides whether the call's data could show a kernel wrong."""
    starts = {view.name: view.of(placed.start) for view in placed.views}
    inputs = [each for name, each in starts.items() if name not in (*expected.written, *expected.scratch)]
    takes_floats = any(view.dtype.is_floating_point for view in placed.views)
    is_telling = all(ops_calls.variety(each) == ops_calls.VARIED for each in inputs if each.numel() > 1)
    # A function of plain values has no others. An op's may be the addresses of its real data.
    is_telling &= any(each.numel() > 1 for each in inputs) or (is_function and not placed.views)
    outputs = _wanted(placed, expected)
    tensors = {name: each for name, each in outputs.items() if torch.is_tensor(each)}
    # A single value beside an array, such as a size or a scale, is not zero in a warm-up either.
    witnesses = [name for name, each in tensors.items() if each.numel() > 1] or tensors or outputs
    for name, output in outputs.items():
        count, is_varied = _what_is_written(output, starts.get(name))
        expected.leeway[name] = tuple(Leeway(tolerance, quantised=count * takes_floats))
        is_telling |= is_varied and name in witnesses
    expected.is_telling = is_telling and not all(map(_is_all_nan, (tensors or outputs).values()))


def _is_all_nan(output: Any) -> bool:
    return bool(
        torch.is_tensor(output) and output.is_floating_point() and output.numel() and (output != output).all()
    )


def _what_is_written(output: Any, start: Any) -> tuple[int, bool]:
    """How many values an op writes, and whether they vary. Of a cache, only the few that change count."""
    if not torch.is_tensor(output):
        return 1, bool(output) and not isinstance(output, str)
    parts = [] if start is None else judging.differing_parts(output, start)
    count, values = 0, set[int]()
    for part in parts:
        after = ops_calls.bits(output[part])
        flags = after != ops_calls.bits(start[part])
        count += int(flags.sum())
        if count < output.numel() / 2 and len(values) < 2:
            values |= {int(after[flags].min()), int(after[flags].max())}
    if parts and count < output.numel() / 2:
        return count, len(values) > 1 or count == 1
    # What was there before may have been the answer already, but in a cache nothing has been written.
    is_cache = start is not None and not parts and output.numel() > judging.PART
    return output.numel(), not is_cache and ops_calls.variety(output) == ops_calls.VARIED


def _study_the_noise(op: Any, placed: memory.Placed, expected: Expected) -> None:
    """Runs A again, and widens each output's leeway to what A differs from itself."""
    for _ in range(RUNS - 1):
        again = _outputs(run(op, placed, guarded=expected.guarded), placed, expected)
        for name, want in _wanted(placed, expected).items():
            got, leeway = again.get(name), Leeway(*expected.leeway[name])
            found = judging.compare(name, got, want, leeway._replace(unordered=""))
            if found.result == "same":
                continue
            expected.is_deterministic = False
            orders = ["all"] if leeway.unordered == "all" else ["rows", "all"]
            choices = [leeway._replace(unordered=how) for how in orders]
            if LEEWAY * found.error <= _MOST_NOISE:
                choices.insert(0, leeway._replace(noise=max(leeway.noise, LEEWAY * found.error)))
            fits = next((each for each in choices if judging.compare(name, got, want, each).is_right), None)
            if fits is None:
                expected.unproven = f"A differs too much from itself to be a standard: {found.detail}"
            expected.leeway[name] = tuple(fits or leeway)


def _try_poison(op: Any, placed: memory.Placed, view: memory.View, expected: Expected) -> None:
    """Has an output poisoned from now on, unless A reads it too, which no schema says and poison shows."""
    if view.buffer not in expected.buffers:
        expected.buffers[view.buffer] = placed.start[view.buffer].clone()
    wanted, now, counts = view.of(expected.buffers), view.of(placed.buffers), set()
    for poison in _TRIAL_POISONS:
        try:
            done = _run_poisoned(op, placed, expected, view, poison)
        except Exception:
            return
        # Where A writes nothing, the poison stays.
        count = 0
        for part in judging.differing_parts(now, wanted):
            present, own = view.bytes_in(placed.buffers)[part], view.bytes_in(placed.start)[part]
            left = (present == poison).all(-1)
            was_poison = torch.stack([(own == each).all(-1) for each in _TRIAL_POISONS]).any(0)
            count += int((left & ~was_poison).sum())
            present.copy_(torch.where(left[..., None], own, present))
        counts.add(count)
        found = _compare(done, placed, expected)
        if len(counts) > 1 or not all(each.is_right for each in found.values()):
            return
        del done
    if count < now.numel():
        _run_poisoned(op, placed, expected, view, memory.POISON)
        view.bytes_in(expected.buffers).copy_(view.bytes_in(placed.buffers))
        expected.poisoned.append(view.name)


def _run_poisoned(
    op: Any, placed: memory.Placed, expected: Expected, more: memory.View | None = None, poison: int = 0
) -> Run:
    def before() -> None:
        for view in _views(placed, expected.poisoned):
            view.bytes_in(placed.buffers).fill_(memory.POISON)
        if more:
            more.bytes_in(placed.buffers).fill_(poison)

    return run(op, placed, guarded=expected.guarded, before=before)


def judge(op: Any, placed: memory.Placed, expected: Expected, runs: int = RUNS) -> Finding:
    """Holds B against what A did. It returns the worst of several runs, since a race need not show in each."""
    worst = Finding("unproven", detail=expected.unproven) if expected.unproven else Finding()
    for _ in range(runs):
        done = _run_poisoned(op, placed, expected)
        if not expected.unproven:
            found = _compare(done, placed, expected).values()
            worst = max(worst, *found, _other_strides(done, expected), key=Finding.badness)
        if stray := _stray(placed, expected):
            return stray
        if done.overrun and not expected.overrun:
            return Finding("stray", detail=done.overrun)
        if not worst.is_right:
            return worst
        del done
    return _kept_result(op, placed, expected) or _reused_result(op, placed, expected) or worst


def rehearse(placed: memory.Placed) -> None:
    """Judges a stand-in that only copies the arguments. A device loads each of torch's kernels on its first use."""
    tensors = (view.of(placed.buffers) for view in placed.views)
    floats = sorted((each for each in tensors if each.is_floating_point()), key=torch.numel)[:3]
    copying = Function(lambda **_: [torch.empty_like(each).copy_(each) for each in floats], 0)
    expected = expect(copying, set(), placed, {"scratch": [], "tolerance": None}, may_poison=True)
    judge(copying, placed, expected, runs=1)


def _kept_result(op: Any, placed: memory.Placed, expected: Expected) -> Finding | None:
    """Catches a B that caches its result. Altered inputs may be invalid, so only an old answer convicts."""
    findings = _with_altered_inputs(op, placed, expected) if expected.responsive else {}
    for name, found in findings.items():
        if name in expected.responsive and found.is_right:
            return Finding("wrong", math.inf, f"{name} stays as it was when the inputs change in place")
    return None


def _reused_result(op: Any, placed: memory.Placed, expected: Expected) -> Finding | None:
    """Catches a B that saves an allocation or a copy on which its callers may rely."""
    for name in reused_results(op, placed) if expected.returned else ():
        if name not in expected.reused:
            detail = f"{name} lies in an argument or in memory that the next call uses again; A's is new"
            return Finding("wrong", math.inf, detail)
    return None


def _with_altered_inputs(op: Any, placed: memory.Placed, expected: Expected) -> dict[str, Finding]:
    return _compare(run(op, placed, guarded=expected.guarded, before=placed.alter), placed, expected)


def _other_strides(done: Run, expected: Expected) -> Finding:
    for name, want in expected.returned.items():
        got: Any = done.returned.get(name)
        is_comparable = torch.is_tensor(got) and torch.is_tensor(want) and got.shape == want.shape
        axes = [axis for axis, size in enumerate(want.shape) if size > 1] if is_comparable else []
        if any(got.stride(axis) != want.stride(axis) for axis in axes) and want.numel():
            detail = f"{name} has the strides {got.stride()}, not {want.stride()}"
            return Finding("wrong", math.inf, detail, list(want.shape))
    return Finding()


def _views(placed: memory.Placed, names: list[str]) -> list[memory.View]:
    return [view for view in placed.views if view.name in names]


def _outputs(done: Run, placed: memory.Placed, expected: Expected) -> dict[str, Any]:
    return {view.name: view.of(placed.buffers) for view in _views(placed, expected.written)} | done.returned


def _wanted(placed: memory.Placed, expected: Expected) -> dict[str, Any]:
    buffers = dict(enumerate(placed.start)) | expected.buffers
    return {view.name: view.of(buffers) for view in _views(placed, expected.written)} | expected.returned


def _compare(done: Run, placed: memory.Placed, expected: Expected) -> dict[str, Finding]:
    outputs, wanted = _outputs(done, placed, expected), _wanted(placed, expected)
    if len(outputs) != len(wanted):
        return {"": Finding("wrong", math.inf, f"it gives {len(outputs)} outputs, not {len(wanted)}")}
    if missing := wanted.keys() - outputs.keys():
        return {"": Finding("wrong", math.inf, f"it does not give {min(missing)}")}
    leeways = {name: Leeway(*expected.leeway[name]) for name in wanted}
    return {name: judging.compare(name, outputs[name], wanted[name], leeways[name]) for name in wanted}


def _stray(placed: memory.Placed, expected: Expected) -> Finding | None:
    """A byte outside the outputs that B has changed, and A has not."""
    placed.put_back(_views(placed, [*expected.written, *expected.scratch]))
    for number, buffer in enumerate(placed.buffers):
        start = placed.start[number]
        for part in judging.differing_parts(buffer, start):
            flags = (buffer[part] != start[part]) & (expected.buffers.get(number, start)[part] == start[part])
            if flags.any():
                return _located(placed, number, judging.first_index(flags, part)[0])
    return None


def _located(placed: memory.Placed, number: int, at: int) -> Finding:
    views = [view for view in placed.views if view.buffer == number]
    for view in views:
        now, before = (ops_calls.bits(view.of(buffers)) for buffers in (placed.buffers, placed.start))
        for part in judging.differing_parts(now, before)[:1]:
            index = judging.first_index(now[part] != before[part], part)
            return Finding("stray", detail=f"it changed its input {view.name} at {index}", shape=view.shape)
    near = min(views, key=lambda view: max(view.offset - at, at - view.end + 1, 0))
    size, place = near.dtype.itemsize, f"between the rows of {near.name}"
    if at >= near.end:
        place = f"past the end of {near.name}, at end+{(at - near.end) // size}"
    elif at < near.offset:
        place = f"before the start of {near.name}, at start-{math.ceil((near.offset - at) / size)}"
    return Finding("stray", detail=f"it wrote {place}", shape=near.shape)

"""Decides whether one output of build B is what build A gives, up to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import ops_calls
import ops_case
import torch

ORDER = ["same", "close", "unproven", "wrong", "stray"]
# Tensors are compared a part at a time, as a KV cache leaves no room for a second one.
PART, _DEVICE_PART = 1 << 21, 1 << 24
# Rounding errors cancel. The mean error of a row may be this part of the tolerance, besides its chance.
_BIAS, _STANDARD_ERRORS = 1 / 6, 5
# Of quantised integers, this part may be rounded the other way. Flags, which have few levels, may not.
_MOST_STEPS, _LEAST_LEVELS = 0.05, 16
_QUANTISED = (torch.int8, torch.uint8)


class Finding(NamedTuple):
    result: str = "same"
    error: float = 0.0
    detail: str = ""
    shape: list[int] | None = None

    @property
    def is_right(self) -> bool:
        return self.result in ("same", "close")

    def badness(self) -> tuple[int, float]:
        return ORDER.index(self.result), self.error


class Leeway(NamedTuple):
    """How far an output may be from A's."""

    # The user's, in place of the type's.
    tolerance: float | None = None
    # For a kernel that is not deterministic: a further tolerance, and "rows" or "all" if its order varies.
    noise: float = 0.0
    unordered: str = ""
    # If it may be a rounding of floats to bytes, how many of its values the op writes.
    quantised: int = 0


def parts(tensor: Any) -> Iterator[tuple[Any, ...]]:
    """Indices that cut a tensor into pieces of whole rows, as far as those are small enough."""
    most, row = PART if tensor.device.type == "cpu" else _DEVICE_PART, math.prod(tensor.shape[1:])
    if tensor.numel() <= most:
        yield ()
    elif row <= most:
        yield from ((slice(start, start + most // row),) for start in range(0, len(tensor), most // row))
    else:
        yield from ((slice(at, at + 1), *rest) for at in range(len(tensor)) for rest in parts(tensor[0]))


def are_equal(first: Any, second: Any) -> bool:
    """Whether two tensors are the same, bit for bit."""
    return first.shape == second.shape and not differing_parts(first, second)


def differing_parts(first: Any, second: Any) -> list[tuple[Any, ...]]:
    indices = list(parts(first))
    flags = [(ops_calls.bits(first[index]) != ops_calls.bits(second[index])).any() for index in indices]
    # One wait for the device, and not one for each part.
    return [index for index, differs in zip(indices, torch.stack(flags).tolist()) if differs]  # noqa: B905


def first_index(flags: Any, part: tuple[Any, ...]) -> list[int]:
    """Where the first flag that is set lies in a whole tensor, of which the flags are for one part."""
    position = int(flags.flatten().byte().argmax())
    index: list[int] = []
    for size in reversed(flags.shape):
        position, rest = divmod(position, size)
        index.insert(0, rest)
    return [at + (part[axis].start if axis < len(part) else 0) for axis, at in enumerate(index)]


def compare(name: str, got: Any, want: Any, leeway: Leeway) -> Finding:
    if not (torch.is_tensor(got) and torch.is_tensor(want)):
        is_same = type(got) is type(want) and got == want
        return Finding() if is_same else Finding("wrong", math.inf, f"{name} is {got!r}, not {want!r}")
    shape = list(want.shape)
    if forms := ops_case.other_form(got, want):
        return Finding("wrong", math.inf, f"{name} is {forms}", shape)
    got, want = (torch.view_as_real(t) if t.is_complex() else torch.atleast_1d(t) for t in (got, want))
    if leeway.unordered:
        got, want = (_sorted(each, leeway.unordered) for each in (got, want))
        name = f"sorted, {name}"
    differing = differing_parts(got, want)
    if not differing:
        return Finding("close" if leeway.unordered else "same")
    check = _of_floats if want.is_floating_point() or leeway.tolerance is not None else _of_integers
    return check(name, got, want, differing, leeway)._replace(shape=shape)


def _sorted(tensor: Any, how: str) -> Any:
    sortable = tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor
    return (sortable if how == "rows" else sortable.flatten()).sort().values


def _of_integers(name: str, got: Any, want: Any, differing: list[Any], leeway: Leeway) -> Finding:
    is_quantised = leeway.quantised and want.dtype in _QUANTISED
    may_round = is_quantised and int(want.max()) - int(want.min()) >= _LEAST_LEVELS
    first, first_far, count = None, None, 0
    for part in differing:
        unequal = got[part] != want[part]
        count += int(unequal.sum())
        first = first or first_index(unequal, part)
        far = (got[part].short() - want[part].short()).abs() > 1 if may_round else unequal
        if not first_far and far.any():
            first_far = first_index(far, part)
    if not first_far and count <= 1 + _MOST_STEPS * leeway.quantised:
        return Finding("close", 1 / 127)
    return _wrong(name, got, want, first_far or first or [], count, math.inf)


def _of_floats(name: str, got: Any, want: Any, differing: list[Any], leeway: Leeway) -> Finding:
    tolerance = max(ops_case.tolerance_for(want.dtype, leeway.tolerance), leeway.noise)
    first, count, largest, biased = None, 0, 0.0, ""
    for part in differing:
        errors, values = ops_case.relative_errors(got[part], want[part], want.dtype)
        bad = errors.abs() > tolerance
        count, largest = count + int(bad.sum()), max(largest, float(errors.abs().max()))
        if count and not first:
            first = first_index(bad.view(want[part].shape), part)
        elif not count:
            biased = biased or _bias(errors, values, tolerance)
    if first:
        return _wrong(name, got, want, first, count, largest)
    return Finding("wrong", largest, f"{name} {biased}") if biased else Finding("close", largest)


def _bias(errors: Any, values: Any, tolerance: float) -> str:
    """Fits each row's errors, and all of them, as a part of the values: a least-squares line through zero."""
    values = values.nan_to_num(0, 0, 0)
    for rows in (len(values), 1):
        error, value = errors.reshape(rows, -1), values.reshape(rows, -1)
        weight = value.square().sum(-1).clamp_(min=1e-30)
        slope = (error * value).sum(-1) / weight
        # A few values can all be rounded the same way.
        chance = _STANDARD_ERRORS * tolerance / 8 / weight.sqrt()
        excess = slope.abs() - chance - _BIAS * tolerance
        if excess.max() > 0:
            worst = float(slope[excess.argmax()])
            way = "large" if worst > 0 else "small"
            return f"is too {way} by {abs(worst):.2%} on average: rounding has no such bias"
    return ""


def _wrong(name: str, got: Any, want: Any, index: list[int], count: int, error: float) -> Finding:
    ours, theirs = (float(each[tuple(index)]) for each in (got, want))
    values = f"is {ours:.6g}, not {theirs:.6g}"
    if want.numel() == 1:  # It may be a plain number, which takes no index.
        return Finding("wrong", error, f"{name} {values}")
    return Finding("wrong", error, f"{name}{index} {values}; {count} of {want.numel()} values differ")

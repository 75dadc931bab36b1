"""Which kernels differ between two builds, and how to say so."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.binary.names import demangle, family, keys, signature
from buildkit.binary.pieces import without_unit_id
from buildkit.model.kernel import Kernel

_FIGURES = {
    "registers": "VGPRs",
    "scalar_registers": "SGPRs",
    "spills": "spills",
    "scalar_spills": "SGPR spills",
    "scratch": "scratch",
    "lds": "LDS",
    "occupancy": "occupancy",
}
_CUDA_FIGURES = {**_FIGURES, "registers": "registers", "lds": "shared"}
_FAMILIES_SHOWN = 3


class KernelChange(NamedTuple):
    """A kernel in two builds. `before` is None for a new one, and `after` for one that is gone."""

    before: Kernel | None
    after: Kernel | None

    @property
    def kernel(self) -> Kernel:
        kernel = self.after or self.before
        assert kernel
        return kernel


def diff(before: Iterable[Kernel], after: Iterable[Kernel]) -> list[KernelChange]:
    """The kernels that differ. A name may repeat, as each source file holds its own copy of a template."""
    sides: dict[tuple[str, str], tuple[list[Kernel], list[Kernel]]] = {}
    was, now = Counter(before), Counter(after)
    for side, kernels in enumerate((was - now, now - was)):
        for kernel in kernels.elements():
            sides.setdefault((kernel.arch, without_unit_id(kernel.name)), ([], []))[side].append(kernel)
    changes = []
    for _, (old, new) in sorted(sides.items()):
        unmatched = []
        for kernel in new:
            if twin := next((other for other in old if other.code == kernel.code), None):
                old.remove(twin)
            else:
                unmatched.append(kernel)
        changes += [KernelChange(old.pop(0) if old else None, kernel) for kernel in unmatched]
        changes += [KernelChange(kernel, None) for kernel in old]
    return changes


def without(
    left_out: Collection[str], before: Sequence[Kernel], after: Sequence[Kernel]
) -> tuple[list[Kernel], list[Kernel]]:
    """A build's kernels and a draft's, without the instances that the draft has left out."""
    # If an edit has changed an instance's parameters, the build has another symbol for it.
    gone = list({each.name for each in before} - {each.name for each in after})
    absent = set(keys(left_out)) if gone else set()
    hidden = {*left_out, *(symbol for symbol, key in zip(gone, keys(gone), strict=True) if key in absent)}
    old, new = ([each for each in side if each.name not in hidden] for side in (before, after))
    return old, new


def figures(change: KernelChange) -> str:
    """The figures that moved, as `VGPRs 48 → 52`."""
    if not change.before or not change.after:
        return "new" if change.after else "removed"
    labels = _CUDA_FIGURES if change.after.arch.startswith("sm_") else _FIGURES
    pairs = ((label, *(getattr(kernel, key) for kernel in change)) for key, label in labels.items())
    return ", ".join(f"{label} {old} → {new}" for label, old, new in pairs if old != new)


def describe(
    before: Sequence[Kernel], after: Sequence[Kernel], edited: Sequence[str] = ()
) -> list[tuple[str, str]]:
    """The labelled lines that `rebuild` prints. `edited` names the kernel sources that changed."""
    if not before or not after:
        return [("kernels", plural(len(after), "kernel"))] if before or after else []
    changes = diff(before, after)
    if not changes:
        lines = [("kernels", f"none of {len(after)} changed")]
        if edited:
            archs = ", ".join(sorted({kernel.arch for kernel in after}))
            cause = f"unless the edit was to host code or comments, a guard compiled it out for {archs}"
            lines.append(("warning", f"{some(edited)} changed, but no device code did: {cause}"))
        return lines

    families: dict[str, list[KernelChange]] = {}
    instances = dict(zip(changes, demangle(change.kernel.name for change in changes), strict=True))
    for change, name in instances.items():
        families.setdefault(family(name) + ("<…>" if "<" in signature(name) else ""), []).append(change)

    def summary(name: str, group: list[KernelChange]) -> str:
        most, moved = max(group, key=_weight), [change for change in group if figures(change)]
        if len(group) == 1 or not moved:
            return f"{name} {figures(most)}".rstrip()
        if len(moved) == len(group) and len(set(map(figures, group))) == 1:
            return f"{name} {figures(most)} in all {len(group)}"
        rest = f", and other figures in {len(moved) - 1} more of {len(group)}" if len(moved) > 1 else ""
        return f"{name} {figures(most)} in {signature(instances[most])}{rest}"

    summaries = (summary(name, group) for name, group in families.items())
    total = len(after) + sum(change.after is None for change in changes)
    lines = [("kernels", f"{len(changes)} of {total} changed: {some(summaries, _FAMILIES_SHOWN)}")]
    for name, group in families.items():
        if spilling := [change for change in group if _new_spills(change) > 0]:
            worst = max(spilling, key=_new_spills)
            detail = figures(worst) if worst.before else f"new, with {_new_spills(worst)} spilled"
            where = f" in {signature(instances[worst])}" if len(group) > 1 else ""
            count = plural(len(spilling), "kernel")
            lines.append(("warning", f"new spills in {count} of {name}: {detail}{where}"))
    return lines


def _new_spills(change: KernelChange) -> int:
    def spilled(kernel: Kernel | None) -> int:
        if kernel is None:
            return 0
        # A cubin states no spill count; spills are part of its stack frame.
        return (kernel.scratch or 0) if kernel.spills is None else kernel.spills + (kernel.scalar_spills or 0)

    return spilled(change.after) - spilled(change.before)


def _weight(change: KernelChange) -> tuple[int, int, int]:
    """How far a kernel has moved. The one that moved most sums up its family."""
    if not change.before or not change.after:
        return (0, 0, 0)
    registers = abs((change.after.registers or 0) - (change.before.registers or 0))
    return (abs(_new_spills(change)), registers, len(figures(change)))

"""What changed between two coverage reports."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec

from buildkit.ops import documents
from buildkit.ops.colours import COLOURS, Row
from buildkit.ops.coverage import Coverage

# A share of the roofline that moves by less than this factor may be the machine's noise.
_NOISE = 1.5
# Within one colour, a change of time is worth a line from this factor on.
NOTABLE = 1.25


class ColourChange(msgspec.Struct, frozen=True):
    """`before` and `after` are colours, or `absent`. Only `broke` is a regression."""

    name: str
    kind: Literal["broke", "fixed", "new", "slower", "faster", "borderline"]
    before: str
    after: str
    reason: str


def read(path: Path) -> Coverage:
    hint = "Give a file written by `buildkit ops coverage --json`."
    return documents.convert(documents.read_json(path, "report"), Coverage, str(path), "report", hint)


def comparable(old: Coverage, new: Coverage) -> bool:
    return (old.dtype, old.sizes) == (new.dtype, new.sizes)


def changes(old: Coverage, new: Coverage, asked: Collection[str] | None) -> list[ColourChange]:
    """`asked` names the operators of a partial run; after a full one, any that vanished counts."""
    before, after = {row.name: row for row in old.ops}, {row.name: row for row in new.ops}
    found = [
        change
        for row in new.ops
        if (change := _change(before.get(row.name), row, old.fast, comparable(old, new)))
    ]
    reasons = {skipped.name: skipped.reason for skipped in new.not_run}
    for name, row in before.items():
        if name not in after and row.colour != "red" and (asked is None or name in asked):
            reason = reasons.get(name, "it is not in this run's catalogue")
            found.append(ColourChange(name, "broke", row.colour, "absent", reason))
    return sorted(found, key=lambda change: change.kind != "broke")


def _change(old: Row | None, new: Row, fast: float, same_work: bool) -> ColourChange | None:
    if old is None:
        return ColourChange(new.name, "new", "absent", new.colour, new.reason)
    if old.colour != new.colour:
        if {old.status, new.status} == {"fast", "slow"} and old.efficiency and new.efficiency:
            low, high = sorted([old.efficiency, new.efficiency])
            if low < fast <= high < low * _NOISE:
                return ColourChange(new.name, "borderline", old.colour, new.colour, new.reason)
        worse = COLOURS.index(new.colour) > COLOURS.index(old.colour)
        return ColourChange(new.name, "broke" if worse else "fixed", old.colour, new.colour, new.reason)
    if (old.status, new.status) == ("slow", "fallback"):
        return ColourChange(new.name, "broke", old.colour, new.colour, new.reason)
    if same_work and old.seconds and new.seconds:
        ratio = new.seconds / old.seconds
        if max(ratio, 1 / ratio) >= NOTABLE:
            reason = f"takes {ratio:.2g} times as long: {old.seconds * 1e6:.1f} → {new.seconds * 1e6:.1f} µs"
            return ColourChange(new.name, "slower" if ratio > 1 else "faster", old.colour, new.colour, reason)
    return None

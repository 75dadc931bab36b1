"""Times the call that is placed on builds A and B, in blocks of turns."""

import random
import statistics
from typing import Any

import msgspec

from buildkit.measure import noise
from buildkit.measure.noise import Block
from buildkit.tune.sides import Sides, StoppedInB
from buildkit.tune.worker import Stopped

# In a sweep, a call is timed no further once this many blocks show it slower than the best, by this many percent.
_FIRST_BLOCKS, _CLEARLY = 2, 10
# Otherwise the same holds against A, after the fewest blocks for which the margin is still a 95% interval.
_ENOUGH_BLOCKS = 3


def take_blocks(sides: Sides, to_beat: float | None, *, cold: bool, may_capture: bool) -> list[Block]:
    """Warms both builds up and times them. In a sweep, `to_beat` is the call's best change so far."""
    plan = sides.ask("a", "warm_up", plan=None, cold=cold, may_capture=may_capture)["plan"]
    try:
        sides.ask("b", "warm_up", plan=plan, cold=cold, may_capture=may_capture)
    except Stopped as stop:
        raise StoppedInB(stop.detail, is_fatal=stop.is_fatal) from None
    enough = _ENOUGH_BLOCKS if to_beat is None else _FIRST_BLOCKS
    allowed = (sides.bench.options.max_slowdown or 0) if to_beat is None else to_beat
    named = {name: sides.side(name) for name in Block._fields}
    blocks: list[Block] = []
    for _ in range(noise.BLOCKS):
        blocks.append(_take_block(sides, named))
        if len(blocks) >= enough and _least_change(blocks) > allowed + _CLEARLY:
            break
    return blocks


def fields_of(blocks: list[Block], *, on_cpu: bool, shared: bool) -> dict[str, Any]:
    """What the blocks add to a `CallResult`."""
    fields = msgspec.structs.asdict(noise.of_blocks(blocks, on_cpu=on_cpu, shared=shared))
    seconds = statistics.median(each for block in blocks for each in block.a)
    return fields | {"a_seconds": seconds, "b_seconds": seconds * (1 + fields["change"] / 100)}


def _take_block(sides: Sides, named: dict[str, str]) -> Block:
    if sides.is_shared:  # The worker takes the turns itself.
        seconds = sides.a.ask("time", sides=list(named.values()))["seconds"]
        return Block(*(seconds[side] for side in named.values()))
    turns = random.sample(list(named.items()), len(named))
    return Block(
        **{name: sides.worker(name).ask("time", sides=[side])["seconds"][side] for name, side in turns}
    )


def _least_change(blocks: list[Block]) -> float:
    timing = noise.of_blocks(blocks, on_cpu=False, shared=True)
    return (timing.change or 0) - (timing.margin or 0)

"""How many waves of a kernel a SIMD can hold at once. No binary states that, so it is worked out."""

import re
from typing import NamedTuple


class _Simd(NamedTuple):
    most_waves: int
    # The vector registers of one lane, and how many of them are given out at a time. Both are for waves of 64.
    registers: int
    granule: int
    # Of the four SIMDs that share it.
    lds: int = 64 << 10
    # Since gfx10 each wave has scalar registers of its own.
    scalar_registers: int | None = None


_AMD = {
    "gfx90[0-9c]": _Simd(10, 256, 4, scalar_registers=800),
    "gfx90a|gfx94[0-2]": _Simd(8, 512, 8, scalar_registers=800),
    "gfx950": _Simd(8, 512, 8, 160 << 10, 800),
    "gfx103[0-6]": _Simd(16, 512, 8, 128 << 10),
    "gfx110[01]|gfx1151|gfx120[01]": _Simd(16, 768, 12, 128 << 10),
    "gfx110[23]|gfx115[023]": _Simd(16, 512, 8, 128 << 10),
}
# Of a quarter of an SM, which has 512 registers for each lane.
_MOST_WARPS = {"sm_75": 8, "sm_(70|80|90|100|103)[af]?": 16, "sm_(86|87|89|120|121)[af]?": 12}


def of_amd(arch: str, registers: int, scalar_registers: int, lds: int, block: int, wave: int) -> int | None:
    """The waves that a kernel's registers allow, and its LDS in its largest `block`. None for an unknown arch."""
    simd = next((each for pattern, each in _AMD.items() if re.fullmatch(pattern, arch)), None)
    if simd is None:
        return None
    widths = 64 // wave
    limits = [simd.most_waves, simd.registers * widths // _rounded_up(registers, simd.granule * widths)]
    if simd.scalar_registers:
        limits.append(simd.scalar_registers // max(scalar_registers, 1))
    if lds:
        waves = simd.lds // lds * _rounded_up(block, wave) // wave
        limits.append(_rounded_up(waves, 4) // 4)
    return min(limits)


def of_nvidia(arch: str, registers: int) -> int | None:
    """The warps that a kernel's registers allow. None for an unknown arch."""
    most = next((each for pattern, each in _MOST_WARPS.items() if re.fullmatch(pattern, arch)), None)
    return most and min(most, 512 // _rounded_up(registers, 8))


def _rounded_up(count: int, granule: int) -> int:
    return max(1, -(-count // granule)) * granule

"""Whether code for one arch runs on a card of another."""

import re
from collections.abc import Collection

# NVIDIA's machine code (sm) or PTX (compute): major, minor, and a for that chip alone or f for its family.
_NUMBERED = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
# Machine code does not pass between these chips and any other.
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}


def runs_on(code: str, card: str) -> bool:
    """Features such as `:xnack-` do not count."""
    built, wanted = _NUMBERED.fullmatch(code), _NUMBERED.fullmatch(card)
    if not (built and wanted):
        return code.partition(":")[0] == card.partition(":")[0]
    made_for, chip = (int(built[2]), int(built[3])), (int(wanted[2]), int(wanted[3]))
    if built[4] == "a":
        return made_for == chip and wanted[4] != "f"
    if built[1] == "compute" and not built[4]:
        # The driver compiles it for any later card.
        return made_for <= chip
    return made_for == chip or (made_for < chip and made_for[0] == chip[0] and not {made_for, chip} & _TEGRA)


def lacking(wanted: list[str], present: Collection[str]) -> list[str]:
    """Those of the wanted cards on which none of the present code runs."""
    return [card for card in wanted if not any(runs_on(code, card) for code in present)]

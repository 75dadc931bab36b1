"""The A/B loop: builds take turns, so that the machine's drift falls on all of them alike."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def take(measure: Callable[[int], _T], rounds: Iterable[Sequence[int]]) -> list[list[_T]]:
    """Measures the sides, by their numbers, in each round's order. Returns each side's results."""
    results: dict[int, list[_T]] = {}
    for order in rounds:
        for side in order:
            results.setdefault(side, []).append(measure(side))
    return [results[side] for side in sorted(results)]


def alternating(pairs: int) -> list[tuple[int, int]]:
    """Rounds of A, B and then B, A, so that neither always runs first."""
    return [(1, 0) if number % 2 else (0, 1) for number in range(pairs)]

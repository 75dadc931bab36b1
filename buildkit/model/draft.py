"""What a draft is to hold, and what `try` reports about it."""

from typing import NamedTuple

from msgspec import Struct

from buildkit.model.kernel import ChangedKernel, Listing
from buildkit.model.record import Compile
from buildkit.model.replay import Replay


class Instances(NamedTuple):
    """The kernel instances that a draft must hold. It may leave out any other."""

    symbols: frozenset[str]
    # Whether it is to be linked and run, and not only read.
    with_host: bool = True
    # Under --watch: those that the calls launch, and a folder for compilers that stay alive while it lasts.
    launched: frozenset[str] = frozenset()
    parking: str = ""


class InstanceCount(Struct, frozen=True):
    """Of the kernel instances in the sources that were drafted in part."""

    compiled: int
    total: int


class DraftedTarget(Struct, frozen=True):
    compiled: list[str]
    cached: list[str]
    # Those of its sources that took a shortcut, in this draft or an earlier one.
    shortcuts: list[str]

    @classmethod
    def of(cls, compiles: list[Compile]) -> "DraftedTarget":
        return cls(
            [unit.source for unit in compiles if unit.outcome == "compiled"],
            [unit.source for unit in compiles if unit.outcome == "cached"],
            [unit.source for unit in compiles if unit.method == "draft"],
        )


class TrialReport(Struct, frozen=True):
    against: int | None
    draft: bool = True
    # Whether the checkout gives just what is pinned.
    up_to_date: bool = False
    targets: dict[str, DraftedTarget] = {}
    package_files: list[str] = []
    kernels: list[ChangedKernel] = []
    # None if all were compiled.
    instances: InstanceCount | None = None
    asm: list[Listing] = []
    replay: Replay | None = None
    exit_code: int | None = None
    other_copies: list[str] = []
    warnings: list[str] = []

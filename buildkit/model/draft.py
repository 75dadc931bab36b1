"""What `try` reports about a draft."""

from msgspec import Struct

from buildkit.model.kernel import ChangedKernel
from buildkit.model.replay import Replay


class DraftedTarget(Struct, frozen=True):
    compiled: list[str]
    cached: list[str]
    # Those of its sources that took a shortcut, in this draft or an earlier one.
    shortcuts: list[str]


class TrialReport(Struct, frozen=True):
    against: int | None
    draft: bool = True
    # Whether the checkout gives just what is pinned.
    up_to_date: bool = False
    targets: dict[str, DraftedTarget] = {}
    package_files: list[str] = []
    kernels: list[ChangedKernel] = []
    replay: Replay | None = None
    exit_code: int | None = None
    other_copies: list[str] = []
    warnings: list[str] = []

"""What the shim tells the backend: a receipt beside each object, and the compiles in progress."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from buildkit.base import cachefile, files
from buildkit.compile import scratch

if TYPE_CHECKING:
    from pathlib import Path

_RECEIPT, _UNSETTLED = ".receipt", ".unsettled"

# A "draft" took a shortcut, so it may differ from what the compiler makes of the source. No build uses one.
MethodName = Literal["plain", "exact", "kernels", "draft"]


@dataclass(frozen=True)
class Receipt:
    """The object is stale once a digest in `reads` differs, or a path in `absent` exists."""

    source: str
    object_digest: str
    outcome: Literal["compiled", "cached"]
    method: MethodName
    reads: dict[str, str]
    absent: list[str]
    seconds: float
    peak_bytes: int
    remote_error: bool
    notes: list[str]
    # Why `reads` may lack a file. If so, the object is stale in every later run.
    incomplete: str = ""


def save(object_path: str, receipt: Receipt) -> None:
    cachefile.save(object_path + _RECEIPT, vars(receipt))


def load(object_path: Path) -> Receipt | None:
    """None when the receipt is missing, damaged or another version's."""
    fields = cachefile.load(f"{object_path}{_RECEIPT}")
    return Receipt(**fields) if fields else None


def clear(object_path: str) -> None:
    files.remove(object_path + _RECEIPT)
    files.remove(object_path + _UNSETTLED)


def note_unsettled(object_path: str) -> None:
    """The compile failed only because a file was saved meanwhile, so it is worth another try."""
    files.write(object_path + _UNSETTLED, b"")


def was_unsettled(object_path: Path) -> bool:
    return os.path.exists(f"{object_path}{_UNSETTLED}")


def running(folder: Path) -> list[tuple[str, float]]:
    """The object and the start (as `time.time()` counts) of each compile, oldest first."""
    return sorted(scratch.in_use(os.fspath(folder)), key=lambda compile: compile[1])

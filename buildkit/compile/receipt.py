"""What the shim tells the driver: a receipt beside each object, and the compiles in progress."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from buildkit.compile import files, scratch

if TYPE_CHECKING:
    from pathlib import Path

FORMAT = 2
SUFFIX = ".receipt"

MethodName = Literal["plain", "exact", "kernels"]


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
    body = json.dumps(vars(receipt)).encode()
    files.write(object_path + SUFFIX, _heading(body) + b"\n" + body)


def load(object_path: Path) -> Receipt | None:
    """None when the receipt is missing, damaged or of another format."""
    try:
        heading, _, body = files.read(f"{object_path}{SUFFIX}").partition(b"\n")
    except OSError:
        return None
    return Receipt(**json.loads(body)) if heading == _heading(body) else None


def running(folder: Path) -> list[tuple[str, float]]:
    """The object and the start (as `time.time()` counts) of each compile, oldest first."""
    return sorted(scratch.in_use(os.fspath(folder)), key=lambda compile: compile[1])


def _heading(body: bytes) -> bytes:
    return f"buildkit receipt {FORMAT} {files.digest(body)}".encode()

"""Finds and removes the work dirs of checkouts that are gone."""

import contextlib
import os
from pathlib import Path

from buildkit.base import files
from buildkit.base.lock import is_locked
from buildkit.model.project import Project

_OWNER = "checkout"


def claim(project: Project) -> None:
    files.write_if_changed(project.work.path.parent / _OWNER, str(project.checkout))


def abandoned(project: Project) -> list[Path]:
    """One that is locked is another container's, in which the checkout is still there."""
    owners = project.work.cache.parent.glob(f"*/{_OWNER}")
    return sorted(
        owner.parent
        for owner in owners
        if owner.is_file()
        and not os.path.lexists(owner.read_bytes())
        and not is_locked(owner.with_name("lock"))
    )


def size(folder: Path) -> int:
    total = 0
    for path in files.below(folder):
        with contextlib.suppress(OSError):
            total += os.lstat(path).st_size
    return total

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
    """The work dirs whose checkouts are gone. A locked one is another container's, which still has its own."""
    owners = filter(Path.is_file, project.work.cache.parent.glob(f"*/{_OWNER}"))
    orphans = (owner.parent for owner in owners if not os.path.lexists(owner.read_bytes()))
    return sorted(folder for folder in orphans if not is_locked(folder / "lock"))


def size(folder: Path) -> int:
    total = 0
    for path in files.below(folder):
        with contextlib.suppress(OSError):
            total += os.lstat(path).st_size
    return total

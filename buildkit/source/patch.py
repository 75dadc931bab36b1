"""The source patch of a build: what `git apply` turns the baseline into, as far as the build read or installed it."""

import codecs
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from buildkit.base import files, secrets
from buildkit.base.errors import Failure
from buildkit.model.project import Project
from buildkit.model.snapshot import Baseline, Snapshot
from buildkit.source.git import Repository, Unusable
from buildkit.source.overlay import PRESETS

_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_HEADING = re.compile(rb'diff --git (?:"a/(.*)" "b/\1"|a/(.*) b/\2)\n(deleted file)?')


class Patch(NamedTuple):
    content: bytes
    # Only those who may read each of its files may read it.
    mode: int


def make(
    project: Project, repository: Repository, baseline: Baseline, snapshot: Snapshot, used: Collection[str]
) -> Patch:
    """Makes the patch for the checkout's `used` files from the overlay, which must hold the snapshot."""
    top = project.checkout.resolve()
    # A tracked link stays one, and the edit is that of the file behind it.
    tracked = baseline.digests.keys() & used
    real = {path: files.relative_to(os.path.realpath(top / path), top) for path in tracked}
    # The config may hold a cache's password, and the overlay's presets are buildkit's.
    wanted = {real.get(path) or path for path in used} - snapshot.looked_for
    wanted -= {PRESETS, files.relative_to(str(project.config_file), project.checkout)}
    present = wanted & snapshot.files.keys()
    edited = [path for path in present if baseline.digests.get(path) != snapshot.files[path].digest]
    gone = baseline.digests.keys() - snapshot.files.keys() - snapshot.not_checked_out
    deleted = [path for path in gone if not os.path.lexists(project.checkout / path)]
    if not (edited or deleted):
        return Patch(b"", files.ANYONE)
    with tempfile.TemporaryDirectory() as scratch:
        copies = Path(scratch, "files")
        copies.mkdir()
        for path in edited:
            (copies / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(project.work.overlay / path, copies / path)
        try:
            content = repository.patch(baseline.commit, copies, edited + deleted)
        except Unusable as reason:
            raise Failure("git", str(reason), "Check the repository.") from None
    return Patch(_without_secrets(content), files.readers_of(project.checkout / path for path in edited))


def narrowed(content: bytes, used: Collection[str]) -> bytes:
    """Cuts a patch down to the `used` files. Up to release 0.3.0, it had all that git did not ignore."""
    kept = []
    for section in _SECTION.split(content):
        if heading := _HEADING.match(section):
            path = heading[2] or codecs.escape_decode(heading[1])[0]
            if heading[3] or os.fsdecode(path) in used:
                kept.append(section)
    return _without_secrets(b"".join(kept))


def _without_secrets(content: bytes) -> bytes:
    """Refuses a patch that holds a secret: with a part of it masked, it would give other code."""
    if secrets.is_in(os.fsdecode(content)):
        raise Failure("secret", "it would hold the value of a secret variable")
    return content

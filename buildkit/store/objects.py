"""Files kept by their SHA-256."""

import hashlib
import os
import stat
from pathlib import Path

from buildkit.base import digests, documents, files
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.base.documents import Damaged
from buildkit.base.events import Events
from buildkit.model.inputs import Inputs
from buildkit.model.record import File
from buildkit.store import input_lists


class Objects:
    def __init__(self, folder: Path, known: Digests, events: Events) -> None:
        self.folder = folder
        self._known = known
        self._events = events
        self._inputs: dict[str, Inputs | None] = {}

    def path(self, sha256: str) -> Path:
        return self.folder / sha256[:2] / sha256

    def holds(self, file: File) -> bool:
        return self._known.file(self.path(file.sha256)) == file.digest

    def has_copy_of(self, path: Path) -> bool:
        """Whether one of our builds has this file."""
        return self.path(digests.sha256(path)).exists()

    def add(self, source: Path, mode: int = files.ANYONE) -> File:
        """`source` must be a file that nobody else writes to."""
        status = source.stat()
        file = File(
            digests.sha256(source),
            digests.of_file(source),
            status.st_size,
            bool(status.st_mode & stat.S_IXUSR),
        )
        if self._needs(file.sha256, file.digest, source.name):
            with (
                source.open("rb") as stream,
                files.replacing(self.path(file.sha256), durable=True, mode=mode) as target,
            ):
                digests.copy(stream, target)
        return file

    def add_inputs(self, inputs: Inputs, *, outside: bool) -> str:
        """Those outside the checkout, or the rest."""
        content = documents.encode(input_lists.spell(inputs, outside=outside))
        sha256 = hashlib.sha256(content).hexdigest()
        if self._needs(sha256, digests.of_bytes(content), "a list of inputs"):
            files.write(self.path(sha256), content, durable=True)
        self._inputs.pop(sha256, None)
        return sha256

    def inputs(self, sha256: str) -> Inputs | None:
        """None if it is lost or damaged."""
        if sha256 not in self._inputs:
            self._known.seen.note(self.path(sha256))
            try:
                stored = documents.load(self.path(sha256), input_lists.InputList)
            except Damaged:
                stored = None
            self._inputs[sha256] = input_lists.parse(stored) if stored else None
        return self._inputs[sha256]

    def unneeded(self, needed: set[str]) -> list[Path]:
        return [
            Path(folder, name)
            for folder, _, names in os.walk(self.folder)
            for name in names
            if name not in needed
        ]

    def _needs(self, sha256: str, digest: str, name: str) -> bool:
        held = self._known.file(self.path(sha256))
        if held not in (ABSENT, digest):
            self._events.say("repaired", f"the stored copy of {name} was damaged: stored it again")
        return held != digest

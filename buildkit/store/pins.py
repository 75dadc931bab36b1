"""Which builds each environment has pinned, so that `gc` keeps them and a new container can find them."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from buildkit.base import digests, documents
from buildkit.model.record import Pin
from buildkit.store.builds import Store

FOLDER = "pins"


class PinNote(Struct, frozen=True):
    """The builds that one environment needs. The last is the pinned one."""

    builds: list[int]
    python: str
    time: float


def notes(store: Store) -> list[PinNote]:
    """The notes of all environments, newest first."""
    return sorted(store.load_all(FOLDER, PinNote).values(), key=lambda note: -note.time)


class Notes:
    """Writes the note of one environment. `place` is buildkit's folder in it."""

    def __init__(self, store: Store, place: Path, python: str) -> None:
        self._store, self._place, self._python = store, place, python

    def write(self, pin: Pin) -> None:
        self._write(pin, held_by(pin))

    @contextlib.contextmanager
    def changing(self, before: Pin | None, pin: Pin) -> Iterator[None]:
        """Notes the builds of both pins during an install, as once that is done a failed write comes too late."""
        earlier = held_by(before) if before and before.store == pin.store else []
        self._write(pin, earlier + held_by(pin))
        yield
        with contextlib.suppress(OSError):
            self.write(pin)

    def forget(self, pin: Pin) -> None:
        self._path(pin).unlink(missing_ok=True)

    def _write(self, pin: Pin, builds: list[int]) -> None:
        path = self._path(pin)
        noted = self._store.load(path, PinNote)
        if noted is None or noted.builds != builds:
            self._store.set_damaged_aside()
            documents.save(path, PinNote(builds, self._python, time.time()))

    def _path(self, pin: Pin) -> Path:
        # A copy of an environment has its pin too, and must not speak for the original.
        status = os.stat(self._place)
        copy = digests.of_bytes(f"{status.st_dev} {status.st_ino}")[:8]
        return self._store.folder / FOLDER / f"{pin.environment}-{copy}.json"


def held_by(pin: Pin) -> list[int]:
    """The builds that a pin keeps from `gc`: the one for `rollback`, and its own."""
    return [*pin.history[-1:], pin.build]

"""What plain compiles have shown about accelerated objects. Each is known by its identity, never by a build."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from buildkit.base import documents
from buildkit.model.record import Compile, Record, Target
from buildkit.store.builds import Store

_CONFIRMATIONS, _DIFFERENCES = "confirmations", "differences"


class Confirmation(Struct, frozen=True):
    """A note that a plain compile gave the same code, unless `unproven` says what could not be compared."""

    source: str
    unproven: list[str]


class Difference(Struct, frozen=True):
    """A note that a plain compile gave other code. While this is stored, the source is compiled plainly."""

    source: str
    differences: list[str]


class Standing(NamedTuple):
    """The sources of the accelerated objects that are not confirmed. None is in both lists."""

    unconfirmed: list[str]
    differing: list[str]


class Confirmations:
    """The stored results: a file for each object, so that containers that share the store need no lock."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def standing(self, targets: Iterable[Target]) -> Standing:
        unconfirmed, differing = set(), set()
        for target in targets:
            for identity, unit in target.accelerated().items():
                if identity in self._differences:
                    differing.add(unit.source)
                elif not self.is_confirmed(identity):
                    unconfirmed.add(unit.source)
        return Standing(sorted(unconfirmed - differing), sorted(differing))

    def is_confirmed(self, identity: str) -> bool:
        found = self.confirmation(identity)
        return found is not None and not found.unproven and identity not in self._differences

    def unchecked(self, targets: Iterable[Target], *, again: bool = False) -> dict[str, Compile]:
        """The objects that were never compared; with `again`, also those that could not be. By identity."""
        return {
            identity: unit
            for target in targets
            for identity, unit in target.accelerated().items()
            if identity not in self._differences
            and not (self.is_confirmed(identity) if again else self.confirmation(identity))
        }

    def confirmation(self, identity: str) -> Confirmation | None:
        return self._store.load(self._path(_CONFIRMATIONS, identity), Confirmation)

    def difference(self, identity: str) -> Difference | None:
        return self._differences.get(identity)

    def plain_sources(self) -> set[str]:
        return {found.source for found in self._differences.values()}

    def distrusted(self, target: Target) -> list[str]:
        """The sources that keep a stored target from being reused. With no difference, this reads no file."""
        plain = self.plain_sources()
        suspects = {identity: unit for identity, unit in target.accelerated().items() if unit.source in plain}
        return [unit.source for identity, unit in suspects.items() if not self.is_confirmed(identity)]

    def add(self, identity: str, found: Confirmation | Difference) -> None:
        path = self._path(_DIFFERENCES if isinstance(found, Difference) else _CONFIRMATIONS, identity)
        self._store.damaged.discard(path)
        documents.save(path, found)
        self.__dict__.pop("_differences", None)

    def unneeded(self, kept: Iterable[Record]) -> list[Path]:
        """The files that these builds do not need. A difference stays for as long as any build has the source."""
        targets = [target for record in kept for target in record.targets.values()]
        identities = {identity for target in targets for identity in target.accelerated()}
        sources = {unit.source for target in targets for unit in target.evidence.compiles}
        confirmed = set(self._store.documents(_CONFIRMATIONS)) - identities
        differing = (identity for identity, found in self._differences.items() if found.source not in sources)
        paths = [self._path(_CONFIRMATIONS, identity) for identity in confirmed]
        return paths + [self._path(_DIFFERENCES, identity) for identity in differing]

    @functools.cached_property
    def _differences(self) -> dict[str, Difference]:
        # So that a new one ends the idle stamp of every checkout that shares the store.
        self._store.watch(_DIFFERENCES)
        return self._store.load_all(_DIFFERENCES, Difference)

    def _path(self, folder: str, identity: str) -> Path:
        return self._store.folder / folder / f"{identity}.json"

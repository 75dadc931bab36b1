"""The builds in `.buildkit/`, and their names."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from buildkit.base import documents, files, mounts, stats
from buildkit.base.digest_index import Digests
from buildkit.base.documents import Damaged
from buildkit.base.errors import UsageError, suggest
from buildkit.base.events import Events
from buildkit.base.lock import locked
from buildkit.model.gate import Run
from buildkit.model.record import Pin, Record
from buildkit.model.replay import Replay
from buildkit.store.objects import Objects

RECORD, LOG, EVENTS, PATCH, RUN = "record.json", "build.log", "events.jsonl", "source.patch", "run.json"
_REPLAY = "replay.json"
_LOOKED_FOR = "looked-for.json"
_NAME = re.compile(r"(?!\d+$)\w[\w.+-]{0,63}")

Shape = TypeVar("Shape")


class Identity(Struct, frozen=True):
    id: str


class Name(Struct, frozen=True):
    build: int


class LookedFor(Struct, frozen=True):
    """Files and folders that a scan would leave out, and that a build has looked for."""

    paths: list[str]


class Store:
    def __init__(self, folder: Path, known: Digests, events: Events) -> None:
        self.folder = folder
        self.objects = Objects(folder / "objects", known, events)
        self.damaged: set[Path] = set()
        self._known = known
        self._events = events
        # Whether another had the lock first, and the builds that were stored since.
        self.has_waited = False
        self.added: list[int] = []

    @functools.cached_property
    def id(self) -> str | None:
        """The store's identity; None until it is first written to."""
        identity = self.load(self.folder / "store.json", Identity)
        return identity.id if identity else None

    def lock(self, *, shared: bool) -> contextlib.AbstractContextManager[int]:
        """The store's lock, which every writer shares and `gc` has alone."""
        _ = self.id  # A newer format is refused before anything is written.
        files.write_if_changed(self.folder / ".gitignore", "*\n")

        def wait() -> None:
            self.has_waited = True
            self._events.say("waiting", f"for another buildkit that uses {self.folder}")

        return locked(self.folder / "lock", wait, shared=shared, optional=shared)

    def establish(self, pin: Pin | None) -> None:
        """Gives the store an identity if it has none. A lost one is taken from the pin, if that is this store's."""
        if self.id is None:
            known = pin and any(name.startswith(pin.environment) for name in self.documents("pins"))
            self.id = pin.store if pin and known else os.urandom(8).hex()
            documents.save(self.folder / "store.json", Identity(self.id))
            if self.damaged:
                self.damaged.clear()
                self._events.say("repaired", f"{self.folder}/store.json was damaged: wrote it again")

    def set_damaged_aside(self) -> None:
        while self.damaged:
            with contextlib.suppress(FileNotFoundError):
                documents.set_aside(path := self.damaged.pop())
                self._events.say("repaired", f"{path} was damaged: kept it as {path.name}.damaged")

    def build_folder(self, build: int) -> Path:
        return self.folder / "builds" / str(build)

    def ids(self) -> list[int]:
        """The builds' ids, newest first, with those whose record is unfinished, damaged or collected."""
        return sorted((int(name) for name in self.listing("builds") if name.isdecimal()), reverse=True)

    def record(self, build: int) -> Record | None:
        return self.load(self.build_folder(build) / RECORD, Record)

    @functools.cached_property
    def records(self) -> list[Record]:
        """The records that can be read, newest first."""
        return list(filter(None, stats.each(self.record, self.ids(), remote=mounts.is_remote(self.folder))))

    def add(self, make: Callable[[int], Record]) -> Record:
        """Stores a build under the next id. `make` gives the record for that id."""
        for build in itertools.count(max(self.ids(), default=0) + 1):
            # mkdir is atomic on a network disk too, so two containers never get one id.
            with contextlib.suppress(FileExistsError):
                self.build_folder(build).mkdir(parents=True)
                break
        record = make(build)
        documents.save(self.build_folder(build) / RECORD, record)
        for outdated in ("records", "_by_code"):
            self.__dict__.pop(outdated, None)
        self.added.append(build)
        return record

    def runs(self, build: int) -> list[Run]:
        """A build's gated runs, oldest first."""
        paths = sorted(self.build_folder(build).glob(f"runs/[0-9]*/{RUN}"), key=os.path.getmtime)
        return [run for path in paths if (run := documents.load(path, Run))]

    def add_replay(self, replay: Replay) -> None:
        assert replay.b, "a draft's verdict is not stored"
        before = self.replay(replay.b)
        # Only a run that judges the same ops right, against the same build, takes back that it is wrong.
        if before and before.is_wrong and not replay.is_wrong:
            faulty = {call.op for call in before.calls if call.result == before.result}
            is_same_trial = (before.a, before.recording) == (replay.a, replay.recording)
            if not (replay.is_right and is_same_trial and faulty <= {call.op for call in replay.calls}):
                return
        documents.save(self.build_folder(replay.b) / _REPLAY, replay)

    def verdict(self, record: Record) -> Replay | None:
        """A build's latest replay, unless one has found a build with the same libraries wrong."""
        twins = map(self.replay, self._by_code.get(record.code, []))
        return next((each for each in twins if each and each.is_wrong), None) or self.replay(record.id)

    def replay(self, build: int) -> Replay | None:
        """The latest replay in which a build was held against another."""
        path = self.build_folder(build) / _REPLAY
        self._known.seen.note(path)
        return documents.load_if_intact(path, Replay)

    @functools.cached_property
    def _by_code(self) -> dict[frozenset[str], list[int]]:
        found: dict[frozenset[str], list[int]] = {}
        for record in self.records:
            found.setdefault(record.code, []).append(record.id)
        return found

    def find(self, word: str) -> Record:
        """A build by its id or its name."""
        names = self.names()
        if not word.isdecimal() and word not in names:
            hint = suggest(word, names) if names else "See `buildkit history`."
            raise UsageError("unknown-build", f"no build is named '{word}'", hint)
        build = int(word) if word.isdecimal() else names[word]
        if record := self.record(build):
            return record
        if (path := self.build_folder(build) / RECORD) in self.damaged:
            raise Damaged(path)
        raise UsageError("unknown-build", f"there is no build {build}", "See `buildkit history`.")

    def names(self) -> dict[str, int]:
        return {name: each.build for name, each in sorted(self.load_all("names", Name).items())}

    @contextlib.contextmanager
    def naming(self, name: str, build: int) -> Iterator[None]:
        """Names the build, and takes that back if the block fails."""
        before, path = self.names().get(check_name(name)), self.folder / "names" / f"{name}.json"
        self.set_damaged_aside()
        documents.save(path, Name(build))
        try:
            yield
        except BaseException:
            documents.save(path, Name(before)) if before else path.unlink()
            raise
        moved = f" (it was build {before})" if before not in (None, build) else ""
        self._events.say("named", f"build {build} is '{name}'{moved}")

    def unreplaced(self, folder: str) -> list[Path]:
        """The damaged documents that were set aside there, and whose place no new one has taken."""
        set_aside = (self.folder / folder).glob("*.damaged")
        return [path for path in set_aside if not path.with_suffix("").exists()]

    def looked_for(self) -> list[str]:
        found = self.load(self.folder / _LOOKED_FOR, LookedFor)
        return found.paths if found else []

    def note_looked_for(self, paths: list[str]) -> None:
        known = self.looked_for()
        self.set_damaged_aside()
        documents.save(self.folder / _LOOKED_FOR, LookedFor(sorted({*known, *paths})))

    def watch(self, folder: str) -> None:
        """Notes that the outcome of this run depends on which files a folder has."""
        self._known.seen.note(self.folder / folder)

    def documents(self, folder: str) -> list[str]:
        return [name.removesuffix(".json") for name in self.listing(folder) if name.endswith(".json")]

    def load_all(self, folder: str, shape: type[Shape]) -> dict[str, Shape]:
        """The documents in a folder that can be read, by name."""
        place = self.folder / folder
        found = {name: self.load(place / f"{name}.json", shape) for name in self.documents(folder)}
        return {name: each for name, each in found.items() if each}

    def load(self, path: Path, shape: type[Shape]) -> Shape | None:
        self._known.seen.note(path)
        try:
            return documents.load(path, shape)
        except Damaged:
            self.damaged.add(path)
            return None

    def listing(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.folder / folder)
        except FileNotFoundError:
            return []


def check_name(name: str, whose: str = "a build's") -> str:
    if not _NAME.fullmatch(name):
        hint = "Use up to 64 letters, digits and . _ + -, and not digits alone: those are ids."
        raise UsageError("usage", f"'{name}' cannot be {whose} name", hint)
    return name

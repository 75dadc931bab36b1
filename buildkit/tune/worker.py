"""One process of the service's Python that replays calls, and the builds that it has loaded."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from buildkit.base.errors import Failure, UsageError
from buildkit.install import probe
from buildkit.ops.channel import Channel, WorkerSetup
from buildkit.session import Session
from buildkit.tune import side_by_side
from buildkit.tune.side_by_side import Unshareable
from buildkit.tune.subject import Subject

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|bad_alloc")


class Stopped(Exception):
    """A step did not end well. Unless it `is_fatal`, the op only raised an error, and the process goes on."""

    def __init__(self, detail: str, *, is_fatal: bool, is_hang: bool = False) -> None:
        self.detail, self.is_fatal, self.is_hang = detail, is_fatal, is_hang

    @property
    def is_for_memory(self) -> bool:
        """Whether the device or the host had too little. That says nothing about a kernel."""
        return bool(_OUT_OF_MEMORY.search(self.detail))


class DamagedData(Exception):
    """A file of the recording is not what its name says."""


class ReplayWorker:
    def __init__(self, service: WorkerSetup) -> None:
        self._service, self._channel = service, Channel(service, "replay_worker.py")
        self._is_starting = False
        self._shim: tuple[list[str], Path] | None = None
        # Each build's ops, by the name of its side.
        self.loaded: dict[str, list[str]] = {}
        # The private copies of each one's libraries, and whether loading it has denormals flushed to zero.
        self.copies: dict[str, dict[str, Path]] = {}
        self.flushes: dict[str, bool] = {}
        self.is_shared = False
        # Whether a call has run in it, which may have done damage that shows later.
        self.is_used = False

    @property
    def folder(self) -> Path:
        return self._channel.folder

    def warm_up(self) -> None:
        if not self._channel.is_open:
            self._channel.start()
            self._channel.send(
                [{"do": "start", "modules": self._service.modules, "device": self._service.device}]
            )
            self._is_starting = True

    def close(self) -> None:
        self._channel.close()
        self.loaded, self._shim, self.is_used = {}, None, False

    def ask(self, do: str, **arguments: object) -> dict[str, Any]:
        self.warm_up()
        if self._is_starting:
            self._is_starting = False
            try:
                self._answer()
            except Stopped as stop:
                self.close()
                message = f"{self._service.python} cannot use torch on its device: {stop.detail}"
                raise UsageError("no-device", message, "Check --device, and that the card works.") from None
        self._channel.send([{"do": do, **arguments}])
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        (facts,) = self._channel.listen()
        if death := facts.get("death"):
            said = [
                line
                for line in self._channel.output().partition("Fatal Python")[0].splitlines()
                if line.strip()
            ]
            self.close()
            detail = death["detail"] + (f": {said[-1].strip()[:300]}" if said else "")
            raise Stopped(detail, is_fatal=True, is_hang=death["status"] == "hang")
        self._channel.output()
        if "damaged" in facts:
            raise DamagedData
        if "error" in facts:
            if not facts["healthy"]:
                self.close()
            raise Stopped(facts["error"], is_fatal=not facts["healthy"])
        return facts

    def load(
        self,
        session: Session,
        side: str,
        subject: Subject,
        ops: set[str],
        *,
        shared: bool,
        before: Callable[[dict[str, Path]], None] = lambda copies: None,
    ) -> None:
        """The targets that have any of these ops. A build that is not `shared` has the process to itself.

        `before` is given the copies of its libraries, just before they are loaded.
        """
        if side in self.loaded and shared == self.is_shared:
            return
        if self.loaded and not (shared and self.is_shared):
            self.close()
        self.warm_up()
        self.is_shared, folder = shared, Path(tempfile.mkdtemp(dir=self.folder.resolve()))
        view = side_by_side.copy(session.project, subject, folder)
        targets = [target for target in subject.targets.values() if ops.intersection(target.ops)]
        paths = [path for target in targets for path in target.libraries]
        symbols, shim = list[str](), None
        if shared:
            needed = side_by_side.openers([view / path for path in subject.libraries])
            self._shim = self._shim or (
                needed,
                side_by_side.shim(needed, self.folder, session.project.build_env),
            )
            symbols, shim = self._shim
            if not set(symbols).issuperset(needed):
                raise Unshareable("they register their ops in different ways")
        libraries = [[str(view / path), session.project.module_at(path)] for path in paths]
        self.copies[side] = {path: view / path for path in subject.libraries}
        before(self.copies[side])
        try:
            facts = self.ask(
                "load",
                side=side,
                libraries=libraries,
                folder=str(folder),
                shim=str(shim or ""),
                symbols=symbols,
            )
        except Stopped as stop:
            self.close()
            if shared:
                raise Unshareable("one does not load beside another") from None
            raise Failure(
                "import", f"{subject.name} does not load: {stop.detail}", "Build it again."
            ) from None
        self.loaded[side], self.flushes[side] = facts["ops"], facts["flushes"]
        if shared and not set(facts["ops"]).issuperset(op for target in targets for op in target.ops):
            raise Unshareable("not all of their ops can be renamed")
        if facts["is_mixed"]:
            raise Unshareable("one would call the other's functions")
        if not shared and (
            stray := probe.other_copy(facts["mapped"], [view / path for path in subject.libraries])
        ):
            self.close()
            raise Failure("shadowed", f"{subject.name} loads {stray}, not its own", probe.OTHER_COPY)

"""One process of the service's Python that replays calls, and the builds that it has loaded."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from buildkit.base import elf
from buildkit.base.errors import Failure, UsageError
from buildkit.install import probe
from buildkit.model.project import Project
from buildkit.model.replay import Call
from buildkit.tune.renaming import Unshareable, compile_shim, library_openers
from buildkit.tune.subject import Subject
from buildkit.workers.channel import WorkerSetup
from buildkit.workers.supervisor import Facts

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|bad_alloc")
_GNU_UNIQUE, _WEAK = 10, 2
_SYMBOL_SIZE, _INFO_OFFSET = 24, 4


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
    def __init__(self, service: WorkerSetup, *, keeps_calls: bool) -> None:
        greeting = {"do": "start", "modules": service.modules, "device": service.device}
        self._service, self._supervisor = service, service.supervisor("replay_worker.py", lambda *_: greeting)
        self._shim: tuple[list[str], str] | None = None
        # Whether it keeps calls' data, and A's results, for the next replay.
        self.keeps_calls = keeps_calls
        # The sides that it holds.
        self.loaded: set[str] = set()
        # The private copies of each one's libraries, and whether loading it has denormals flushed to zero.
        self.copies: dict[str, dict[str, Path]] = {}
        self.flushes: dict[str, bool] = {}
        self.is_shared = False
        # Whether a call has run in it, which may have done damage that shows later.
        self.is_used = False

    @property
    def folder(self) -> Path:
        return self._supervisor.folder

    def warm_up(self) -> None:
        self._supervisor.start()

    def close(self) -> None:
        self._supervisor.close()
        self.loaded, self._shim, self.is_used = set(), None, False

    def ask(self, do: str, **arguments: object) -> Facts:
        try:
            for facts in self._supervisor.handshake(self._service.timeout):
                self._checked(facts)
        except Stopped as stop:
            message = f"{self._service.python} cannot use torch on its device: {stop.detail}"
            raise UsageError("no-device", message, "Check --device, and that the card works.") from None
        (facts,) = self._supervisor.ask({"do": do, **arguments}, self._service.timeout)
        return self._checked(facts)

    def _checked(self, facts: Facts) -> Facts:
        if not self._supervisor.is_running:
            self.close()
        if death := facts.get("death"):
            said = self._supervisor.output.partition("Fatal Python")[0].strip().splitlines()
            detail = death["detail"] + (f": {said[-1].strip()[:300]}" if said else "")
            raise Stopped(detail, is_fatal=True, is_hang=death["status"] == "hang")
        if "damaged" in facts:
            raise DamagedData
        if "error" in facts:
            raise Stopped(facts["error"], is_fatal=not facts["healthy"])
        return facts

    def place(self, call: Call, data: Path) -> None:
        """Has the process make the call's tensors."""
        try:
            self.ask("place", call=msgspec.to_builtins(call), folder=str(data), keep=self.keeps_calls)
        except Stopped as stop:
            if stop.is_for_memory:
                raise
            message = f"the tensors of a call of {call.op} cannot be made here: {stop.detail}"
            hint = "Replay it on the kind of device that it was recorded on."
            raise UsageError("no-device", message, hint) from None

    def load(
        self,
        project: Project,
        side: str,
        subject: Subject,
        ops: set[str],
        *,
        shared: bool,
        before: Callable[[], None] | None,
    ) -> None:
        """Loads the targets that have any of these ops. A build that is not `shared` has the process to itself.

        `before` is called once there are `copies` of its libraries, just before they are loaded.
        """
        if side in self.loaded and shared == self.is_shared:
            return
        if self.loaded and not (shared and self.is_shared):
            self.close()
        self.warm_up()
        self.is_shared, folder = shared, Path(tempfile.mkdtemp(dir=self.folder.resolve()))
        view = _private_copy(project, subject, folder)
        targets = subject.targets_with(ops)
        paths = [path for name in targets for path in subject.targets[name].libraries]
        copies = {path: view / path for path in subject.libraries}
        symbols, shim = self._shim_for(project, list(copies.values())) if shared else ([], "")
        libraries = [[str(view / path), project.module_at(path)] for path in paths]
        self.copies[side] = copies
        if before:
            before()
        try:
            facts = self.ask(
                "load", side=side, libraries=libraries, folder=str(folder), shim=shim, symbols=symbols
            )
        except Stopped as stop:
            self.close()
            if shared:
                raise Unshareable("one does not load beside another") from None
            raise probe.load_failure(subject.name, stop.detail.replace(f"{view}/", "")) from None
        self.loaded.add(side)
        self.flushes[side] = facts["flushes"]
        registered = {op for name in targets for op in subject.registered[name]}
        if shared and not (registered & ops).issubset(facts["ops"]):
            raise Unshareable("not all of their ops can be renamed")
        if facts["is_mixed"]:
            raise Unshareable("one would call the other's functions")
        stray = None if shared else probe.other_copy(facts["mapped"], list(copies.values()))
        if stray:
            self.close()
            raise Failure("shadowed", f"{subject.name} loads {stray}, not its own", probe.OTHER_COPY)

    def _shim_for(self, project: Project, libraries: list[Path]) -> tuple[list[str], str]:
        """The functions that this process's shim stands in for, and its path."""
        needed = library_openers(libraries)
        self._shim = self._shim or (needed, compile_shim(needed, self.folder, project.build_env))
        if not set(self._shim[0]).issuperset(needed):
            raise Unshareable("they register their ops in different ways")
        return self._shim


def _private_copy(project: Project, subject: Subject, folder: Path) -> Path:
    """The package as the subject would have it. The loader knows a file by its inode, hence the copies."""
    copies = {}
    (folder / "files").mkdir(parents=True)
    for number, (path, file) in enumerate(subject.files.items()):
        copies[path] = Path(shutil.copyfile(file, folder / "files" / f"{number}-{Path(path).name}"))
        if path in subject.libraries:
            _weaken(copies[path])
    return probe.make_view(project, copies, folder / "view")


def _weaken(library: Path) -> None:
    """Makes GCC's unique symbols, the statics of inline functions, weak: they would bind to the first build."""
    parsed = elf.load(library)
    with open(library, "r+b") as stream:
        for table in parsed.of_type(elf.DYNSYM):
            for number, info in enumerate(bytes(parsed.content(table))[_INFO_OFFSET::_SYMBOL_SIZE]):
                if info >> 4 == _GNU_UNIQUE:
                    place = table.offset + number * _SYMBOL_SIZE + _INFO_OFFSET
                    os.pwrite(stream.fileno(), bytes([_WEAK << 4 | info & 0xF]), place)

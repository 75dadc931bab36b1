"""A device in the service's Python, on which catalogue entries are run."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from buildkit.base.errors import UsageError
from buildkit.base.events import Activity, Events
from buildkit.measure.catalogue import Catalogue, Recipe
from buildkit.ops.observations import Machine, Observation
from buildkit.project.resolve import Request
from buildkit.workers.channel import WorkerSetup
from buildkit.workers.supervisor import Facts


class DeviceOptions(NamedTuple):
    """What the command line says about where and how to run operators. An empty value means the default."""

    request: Request
    python: str | None
    device: str
    imports: Sequence[str]
    catalogues: Sequence[Path]
    timeout: float
    dtype: str | None
    sizes: Mapping[str, int]
    ranks: int | None
    backend: str
    fast: float


class Bench:
    def __init__(
        self, service: WorkerSetup, options: DeviceOptions, catalogue: Catalogue, events: Events
    ) -> None:
        self.service, self.options, self.catalogue, self.events = service, options, catalogue, events
        self._unusable: dict[str, Observation] = {}
        self._loaded: dict[str, list[str]] = {}

    def start(self, stack: ExitStack) -> None:
        """Finds the device and its defaults. The workers end with `stack`."""
        service, options = self.service, self.options
        self.catalogue.sizes("CPU", options.sizes)  # A mistyped size is refused before torch is imported.
        self._single = _Workers(service)
        stack.callback(self._single.supervisor.close)
        self.machine = _machine(service, self._single.start())
        on_cpu = self.machine.key == "CPU"
        self.dtype = options.dtype or ("float32" if on_cpu else "float16")
        self.sizes = self.catalogue.sizes(self.machine.key, options.sizes)
        self.ranks = options.ranks or (2 if on_cpu else min(2, len(self.machine.cards)))
        self.backend = options.backend or self.machine.backend
        self._group = _Workers(service, self.ranks, self.backend)
        stack.callback(self._group.supervisor.close)

    def spec(self, entry: Recipe) -> dict[str, Any]:
        dtype = self.dtype if self.dtype in entry.dtypes or not entry.dtypes else entry.dtypes[0]
        return {**self.catalogue.recipe(entry), "dtype": dtype, "sizes": self.sizes}

    def obstacle(self, entry: Recipe) -> str:
        """Why the entry cannot be tried on this machine, if so."""
        if entry.keys and self.machine.key not in entry.keys:
            return f"it is not for {self.machine.key} devices"
        return entry.untested

    def run(self, entry: Recipe, **changes: Any) -> Observation:
        """Runs one operator. `changes` replace keys of its spec."""
        if entry.group and not self.backend:
            error = f"torch has no backend for {self.machine.device}; name one with --backend"
            return Observation(error=error)
        if entry.namespace in self._unusable:
            return self._unusable[entry.namespace]
        self.events.progress([Activity(entry.name, time.time())])
        seen = (self._group if entry.group else self._single).run(self.spec(entry) | changes)
        self._loaded[entry.namespace] = seen.loaded
        is_undefined = seen.registration == "undefined" and self.catalogue.modules.get(entry.namespace)
        is_absent = is_undefined and not seen.loaded and not self.service.modules
        if is_absent or (seen.death and seen.step == "import"):
            self._unusable[entry.namespace] = seen
        return seen

    def extensions(self, entry: Recipe) -> list[str]:
        """The files or modules that bring the operator; failing that, the first that should have."""
        return self._loaded.get(entry.namespace) or self.catalogue.modules.get(entry.namespace, [])[:1]

    def absence(self, entry: Recipe, seen: Observation) -> str:
        """Why an operator that does not exist here was not expected to, if so."""
        if seen.registration != "undefined" or seen.import_error:
            return ""
        modules = self.catalogue.modules.get(entry.namespace)
        if modules and not seen.loaded:
            return f"{modules[0]} is not installed"
        return "only some versions and platforms have it" if entry.optional else ""


class _Workers:
    """One process, or with a `backend`, the ranks of a group. They start when needed, also after a death."""

    def __init__(self, service: WorkerSetup, ranks: int = 1, backend: str = "") -> None:
        start = {"device": service.device, "modules": service.modules, "backend": backend, "ranks": ranks}

        def greeting(folder: Path, rank: int) -> Facts:
            return {**start, "store": str(folder / "store"), "rank": rank}

        self.supervisor = service.supervisor("ops_worker.py", greeting, ranks)
        self._timeout, self._is_group = service.timeout, bool(backend)
        self._started = Observation()
        self._is_used, self._can_profile = False, True

    def start(self) -> Observation:
        """Starts the workers if needed. Their answer has no `machine` if that failed, and it is not tried again."""
        if not (self.supervisor.is_running or self._started.error or self._started.death):
            self._started = self._observe(self.supervisor.handshake(self._timeout))
            self._is_used = False
            if not self.supervisor.is_running:
                self._started.machine = None
        return self._started

    def run(self, spec: Mapping[str, Any]) -> Observation:
        if self.start().machine is None:
            return self._started
        was_used, self._is_used = self._is_used, True
        seen = self._observe(self.supervisor.ask({**spec, "profile": self._can_profile}, self._timeout))
        if seen.death and seen.step == "profile":
            self._can_profile = False
            return self.run(spec)
        # An earlier operator may have done the damage: only a fresh process convicts this one.
        if was_used and not self.supervisor.is_running and not (seen.death and seen.death.status == "hang"):
            return self.run(spec)
        return seen

    def _observe(self, answers: list[Facts]) -> Observation:
        ranks = msgspec.convert(answers, list[Observation])
        seen = min(ranks, key=_blame)
        seen.output = self.supervisor.output
        # After an error in one rank, the ranks of a group may be out of step.
        if self._is_group and any(map(_has_raised, ranks)):
            self.supervisor.close()
        return seen


def _has_raised(rank: Observation) -> bool:
    return bool(rank.error or (rank.contiguous and rank.contiguous.status in ("error", "missing")))


def _blame(rank: Observation) -> tuple[bool, bool, bool, bool, float]:
    """Sorts first the rank that speaks for the group: a crash or an error explains why another hangs."""
    crashed = rank.death is not None and rank.death.status == "crash"
    wrong = rank.contiguous is not None and not rank.right
    seconds = rank.contiguous.seconds if rank.contiguous else 0
    return not crashed, not _has_raised(rank), not rank.death, not wrong, -(seconds or 0)


def _machine(service: WorkerSetup, started: Observation) -> Machine:
    if started.machine:
        return started.machine
    cause = started.error or (started.death.detail if started.death else "")
    cause += f"\n{started.output[-1500:].strip()}" if started.death else ""
    message = f"{service.python} cannot use torch on {service.device or 'its device'}: {cause}"
    hint = "Name the service's interpreter with --python, the device with --device, "
    raise UsageError("no-device", message, f"{hint}and the vendor's torch module with --import.")

"""A device in the service's Python, on which catalogue entries are run."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from buildkit.base import process
from buildkit.base.errors import UsageError, some
from buildkit.base.events import Activity, Events
from buildkit.measure.catalogue import Catalogue, Recipe
from buildkit.ops.colours import FAST
from buildkit.ops.observations import Machine, Observation
from buildkit.workers.channel import Channel, WorkerSetup

# MERGED The processes that run operators in the service's Python, replaced whenever one dies or hangs.


class Workers:
    """One process, or with a `backend`, the ranks of a process group. They start when first needed."""

    def __init__(self, service: WorkerSetup, ranks: int = 1, backend: str = "") -> None:
        self._service, self._ranks, self._backend = service, ranks, backend
        self._channel = Channel(service, "ops_worker.py", ranks)
        self._started = Observation()
        self._used = False
        self._can_profile = True

    def close(self) -> None:
        self._channel.close()
        self._used = False

    def machine(self) -> Machine:
        started = self._start()
        if started.machine is None:
            cause = started.error or (started.death.detail if started.death else "")
            raise UsageError(
                "no-device",
                f"{self._service.python} cannot use torch on {self._service.device or 'its device'}: {cause}"
                + (f"\n{started.output[-1500:].strip()}" if started.death else ""),
                "Name the service's interpreter with --python, the device with --device, "
                "and the vendor's torch module with --import.",
            )
        return started.machine

    def run(self, spec: Mapping[str, Any]) -> Observation:
        if self._start().machine is None:
            return self._started
        was_used, self._used = self._used, True
        seen = self._ask([{**spec, "profile": self._can_profile}] * self._ranks)
        if seen.death and seen.step == "profile":
            self._can_profile = False
            return self.run(spec)
        # An earlier operator may have done the damage: only a fresh process convicts this one.
        if was_used and not self._channel.is_open and not (seen.death and seen.death.status == "hang"):
            return self.run(spec)
        return seen

    def _start(self) -> Observation:
        if self._channel.is_open or self._started.error or self._started.death:
            return self._started
        service = self._service
        self._channel.start()
        start = {"device": service.device, "modules": service.modules, "backend": self._backend}
        start |= {"store": str(self._channel.folder / "store")}
        self._started = self._ask([{**start, "rank": r, "ranks": self._ranks} for r in range(self._ranks)])
        if self._started.error or self._started.death:
            self._started.machine = None
            self.close()
        return self._started

    def _ask(self, requests: Sequence[Mapping[str, Any]]) -> Observation:
        ranks = [msgspec.convert(facts, Observation) for facts in self._channel.ask(requests)]
        seen = min(ranks, key=_blame)
        seen.output = self._channel.output()
        # After an error in one rank, the ranks of a group may be out of step.
        failed = any(rank.error or _raised(rank) for rank in ranks) and self._backend
        if failed or any(rank.death or not rank.healthy for rank in ranks):
            self.close()
        return seen


def _raised(rank: Observation) -> bool:
    return rank.contiguous is not None and rank.contiguous.status in ("error", "missing")


def _blame(rank: Observation) -> tuple[bool, bool, bool, bool, float]:
    """Least for the rank that speaks for the group: a crash or an error explains why another hangs."""
    crashed = rank.death is not None and rank.death.status == "crash"
    wrong = rank.contiguous is not None and not rank.right
    seconds = rank.contiguous.seconds if rank.contiguous else 0
    return not crashed, not (rank.error or _raised(rank)), not rank.death, not wrong, -(seconds or 0)


class BenchSettings(NamedTuple):
    """An empty or zero value stands for the device's default."""

    dtype: str = ""
    sizes: Mapping[str, int] = {}
    ranks: int = 0
    backend: str = ""
    fast: float = FAST


class Bench:
    def __init__(
        self,
        service: WorkerSetup,
        settings: BenchSettings,
        catalogue: Catalogue,
        events: Events,
        stack: contextlib.ExitStack,
    ) -> None:
        self.service, self.settings, self.catalogue, self.events = service, settings, catalogue, events
        catalogue.sizes("CPU", settings.sizes)  # A mistyped size is refused before torch is imported.
        self._single = stack.enter_context(contextlib.closing(Workers(service)))
        self.machine = self._single.machine()
        on_cpu = self.machine.key == "CPU"
        self.dtype = settings.dtype or ("float32" if on_cpu else "float16")
        self.sizes = catalogue.sizes(self.machine.key, settings.sizes)
        self.ranks = settings.ranks or (2 if on_cpu else min(2, len(self.machine.cards)))
        self.backend = settings.backend or self.machine.backend
        self._group = stack.enter_context(contextlib.closing(Workers(service, self.ranks, self.backend)))
        self._unusable: dict[str, Observation] = {}
        self._loaded: dict[str, list[str]] = {}

    def spec(self, entry: Recipe, **sizes: int) -> dict[str, Any]:
        dtype = self.dtype if self.dtype in entry.dtypes or not entry.dtypes else entry.dtypes[0]
        return {**self.catalogue.recipe(entry), "dtype": dtype, "sizes": self.sizes | sizes}

    def obstacle(self, entry: Recipe) -> str:
        """Why the entry cannot be tried on this machine, if so."""
        if entry.keys and self.machine.key not in entry.keys:
            return f"it is not for {self.machine.key} devices"
        return entry.untested

    def run(self, entry: Recipe, **changes: Any) -> Observation:
        """`changes` replace keys of the spec."""
        if entry.group and not self.backend:
            return Observation(
                error=f"torch has no backend for {self.machine.device}; name one with --backend"
            )
        if entry.namespace in self._unusable:
            return self._unusable[entry.namespace]
        self.events.progress([Activity(entry.name, time.time())])
        seen = (self._group if entry.group else self._single).run(self.spec(entry) | changes)
        self._loaded[entry.namespace] = seen.loaded
        not_loaded = seen.registration == "undefined" and self.catalogue.modules.get(entry.namespace)
        if (seen.death and seen.step == "import") or (
            not_loaded and not seen.loaded and not self.service.modules
        ):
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
            return f"{some(modules[:1])} is not installed"
        return "only some versions and platforms have it" if entry.optional else ""


@contextlib.contextmanager
def opened(
    service: WorkerSetup, settings: BenchSettings, catalogue: Catalogue, events: Events
) -> Iterator[Bench]:
    with process.supervised(), contextlib.ExitStack() as stack:
        stack.callback(events.progress, [])
        yield Bench(service, settings, catalogue, events, stack)

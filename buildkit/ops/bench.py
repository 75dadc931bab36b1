"""A device in the service's Python, on which catalogue entries are run."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from buildkit.base import process
from buildkit.base.errors import some
from buildkit.base.events import Activity, Events
from buildkit.ops.catalogue import Catalogue, Recipe
from buildkit.ops.channel import WorkerSetup
from buildkit.ops.colours import FAST
from buildkit.ops.observations import Observation
from buildkit.ops.workers import Workers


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

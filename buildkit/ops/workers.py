"""The processes that run operators in the service's Python, replaced whenever one dies or hangs."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from buildkit.base.errors import UsageError
from buildkit.ops.channel import Channel, WorkerSetup
from buildkit.ops.observations import Machine, Observation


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

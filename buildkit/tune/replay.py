"""Replays calls on two builds: are B's results A's, does B stay in bounds, and how much faster is it?"""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from buildkit.base import process
from buildkit.base.errors import Failure
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.model.replay import Replay
from buildkit.ops.channel import WorkerSetup
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune import calls as call_sources
from buildkit.tune.launched import KernelIndex
from buildkit.tune.pair import Pair, Workbench
from buildkit.tune.worker import DamagedData, ReplayWorker

# A loaded build keeps its memory on the card for as long as the process lives.
_MOST_BUILDS = 20


class ReplayOptions(NamedTuple):
    # A recording, or an operator of the catalogue. With none, the latest recording, or else the catalogue.
    calls: str | None = None
    cache: Literal["warm", "cold"] = "warm"
    device: str = ""
    timeout: float = 60


class Replayer:
    """Keeps its workers between replays."""

    def __init__(self, project: Project, options: ReplayOptions) -> None:
        imports = project.preset.device.imports
        service = WorkerSetup(
            project.python.executable, project.service_env, imports, options.device, options.timeout
        )
        self.options = options
        self.first, self.second = ReplayWorker(service), ReplayWorker(service)
        self._bench = Workbench(self.first, self.second, KernelIndex(), options.cache)

    def replay(self, session: Session, a: Record, b: Record) -> Replay:
        """The result is stored with B."""
        if len(self.first.loaded) > _MOST_BUILDS:
            self.first.close()
        pair = Pair(self._bench, session, a, b)
        with call_sources.chosen(session, a, self.options.calls, pair.cook) as source:
            try:
                found = pair.replay(source)
            except DamagedData:
                raise recordings.damaged(source.name) from None
            finally:
                session.events.progress([])
        if any(call.result == "stray" for call in found.calls):
            self.first.close()
        self.second.close()
        if a.id != b.id:
            with session.events.optional(f"the result is not kept with build {b.id}"):
                session.store.add_replay(found)
        return found


@contextlib.contextmanager
def replayer(project: Project, options: ReplayOptions) -> Iterator[Replayer]:
    """Its worker imports torch from now on."""
    made = Replayer(project, options)
    with process.supervised(), contextlib.closing(made.first), contextlib.closing(made.second):
        made.first.warm_up()
        yield made


def failure(replay: Replay, consequence: str = "") -> Failure | None:
    if replay.is_right:
        return None
    call = next(call for call in replay.calls if call.result == replay.result)
    message = f"build {replay.b} is not right{consequence}: {call.op}({call.arguments}): {call.result}: {call.detail}"
    hint = f"`buildkit diff {replay.a} {replay.b}` shows what differs."
    return Failure("wrong", message, hint)

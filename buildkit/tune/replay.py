"""Replays calls on two builds: are B's results A's, does B stay in bounds, and how much faster is it?"""

import contextlib
from collections.abc import Iterator

from buildkit.base import process
from buildkit.base.errors import Failure
from buildkit.compile.cache import Cache
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions, name_of
from buildkit.ops.channel import WorkerSetup
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune import calls as call_sources
from buildkit.tune import subject, verdict
from buildkit.tune.launched import KernelIndex
from buildkit.tune.pair import Pair, Workbench
from buildkit.tune.subject import Subject
from buildkit.tune.worker import DamagedData, ReplayWorker

# A loaded build keeps its memory on the card for as long as the process lives.
_MOST_BUILDS = 20


class Replayer:
    """Keeps its workers between replays."""

    def __init__(self, project: Project, options: ReplayOptions) -> None:
        imports = project.preset.device.imports
        service = WorkerSetup(
            project.python.executable, project.service_env, imports, options.device, options.timeout
        )
        self.options = options
        self.first, self.second = ReplayWorker(service), ReplayWorker(service)
        self._bench = Workbench(self.first, self.second, KernelIndex(Cache(str(project.work.cache))), options)

    def replay(self, session: Session, a: Record, b: Subject) -> Replay:
        """Holds B against A. If B is a build, the result is stored with it."""
        if len(self.first.loaded) > _MOST_BUILDS:
            self.first.close()
        first = subject.of_build(session, a)
        with (
            contextlib.closing(Pair(self._bench, session, first, b)) as pair,
            call_sources.chosen(session, a, self.options.calls, pair.cook) as source,
        ):
            try:
                found = verdict.of(pair, source, session, self.options)
            except DamagedData:
                raise recordings.damaged(source.name) from None
            finally:
                session.events.progress([])
        if any(call.result == "stray" for call in found.calls):
            self.first.close()
        self.second.close()
        if b.build not in (a.id, None):
            with session.events.optional(f"the result is not kept with {b.name}"):
                session.store.add_replay(found)
        return found


@contextlib.contextmanager
def replayer(project: Project, options: ReplayOptions) -> Iterator[Replayer]:
    """Its worker imports torch from now on."""
    made = Replayer(project, options)
    with process.supervised(), contextlib.closing(made.first), contextlib.closing(made.second):
        made.first.warm_up()
        yield made


def failure(replay: Replay, options: ReplayOptions, consequence: str = "") -> Failure | None:
    name, most = name_of(replay.b), options.max_slowdown
    if replay.result == "unproven":
        hint = "Record a program that calls that code with real data. Or with --op, ask only about some ops."
        return Failure("unproven", f"{name} is unproven{consequence}: {replay.reason}", hint)
    if replay.is_right and most is not None:
        if replay.change is None or replay.margin is None:
            return Failure("unproven", f"{name} could not be timed{consequence}", "Leave out --max-slowdown.")
        if replay.change - replay.margin > most:
            message = f"{name} is too slow{consequence}: {replay.in_words} against build {replay.a}"
            return Failure("slower", message, f"--max-slowdown allows {most:g}%.")
    if replay.is_right:
        return None
    call = next(call for call in replay.calls if call.result == replay.result)
    finding = f"{call.op}({call.arguments}): {call.result}: {call.detail}"
    message = f"{name_of(replay.b)} is not right{consequence}: {finding}"
    hint = f"`buildkit diff {replay.a} {replay.b}` shows what differs."
    if replay.b is None:
        hint = f"That is a draft's verdict. If you doubt it, `buildkit rebuild --against {replay.a}` judges a build."
    return Failure("wrong", message, hint)

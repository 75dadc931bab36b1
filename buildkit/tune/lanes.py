"""Drafts several points of a sweep at once. Each *lane* is a work dir, in which one process drafts at a time."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.api import Timeline
from buildkit.base import files, priority, process, temporary
from buildkit.base.errors import BuildkitError, Failure, from_os_error
from buildkit.base.events import Event, Events
from buildkit.binary import host
from buildkit.model import costs
from buildkit.model.record import Record
from buildkit.project import jobs
from buildkit.project.resolve import Request
from buildkit.rebuild import check, pipeline, storage
from buildkit.rebuild.options import Hooks, Rebuilding, RebuildOptions
from buildkit.session import Session, exclusive
from buildkit.tune import differences, subject
from buildkit.tune.drafts import Drafter
from buildkit.tune.subject import Subject

# Each further lane costs a configure and a build tree. With few cores, one draft keeps them busy.
_MOST_LANES, _LEAST_JOBS = 16, 4
_ORDER, _OUTCOME = "order", "outcome"
# Not -m, which would put the checkout on the import path.
_START = "import sys; sys.path[:] = {!r}; from buildkit.tune.lanes import main; main(sys.argv[1])"


class Order(NamedTuple):
    """One draft to make."""

    # With the point's values, and without any.
    request: Request
    unchanged: Request
    steps: RebuildOptions
    baseline: Record
    # None if the draft must hold every instance.
    drafter: Drafter | None


class Outcome(NamedTuple):
    draft: Subject | BuildkitError
    said: list[Event]
    # The order's, which may have learnt of more instances to compile.
    drafter: Drafter | None


class Lane:
    def __init__(self, number: int, flags: dict[str, object]) -> None:
        self.number, self._flags = number, flags
        self._stack = contextlib.ExitStack()
        # Whether it is known to hold the target's objects.
        self.is_warm = number == 0

    def start(self, order: Order, folder: Path) -> None:
        """Starts a draft, whose files go to `folder`."""
        own = order._replace(request=self._here(order.request), unchanged=self._here(order.unchanged))
        self.folder = folder
        files.write(folder / _ORDER, pickle.dumps(own))
        command = [sys.executable, "-c", _START.format(sys.path), str(folder)]
        starting = process.started(command, stdout=subprocess.DEVNULL, stderr=None, lasting=True)
        self._child = self._stack.enter_context(starting)

    def outcome(self) -> Outcome | None:
        """What the draft has come to, or None while it is still being made."""
        code = self._child.poll()
        if code is None:
            return None
        self.stop()
        if code:
            message = f"the process that drafts it {process.describe_exit(code)}"
            return Outcome(Failure("compile", message, "Try fewer --jobs."), [], None)
        found: Outcome = pickle.loads(files.read(self.folder / _OUTCOME))
        self.is_warm |= isinstance(found.draft, Subject)
        return found

    def stop(self) -> None:
        self._stack.close()

    def _here(self, request: Request) -> Request:
        return request._replace(lane=self.number, flags={**request.flags, **self._flags})


def open_lanes(session: Session, baseline: Record, most: int) -> list[Lane]:
    """The lanes that the cores and the memory allow. The first is the usual work dir; others start from ccache."""
    project = session.project
    peak = costs.learn(session.store.records, list(baseline.targets)).peak_bytes
    machine = jobs.capacity()
    # The first lane may take every core, as new ones run at the lowest priority. They get half of the memory.
    total = jobs.choose(project, machine._replace(memory=machine.memory // 2), peak, Events())
    count = min(most, total, _MOST_LANES)
    if count < 2 or total < _LEAST_JOBS or not project.toolchain.ccache:
        return [Lane(0, {})]
    session.events.say("sweep", f"drafting {count} points at once")
    share = {"jobs": total // (count - 1), "cluster.ray": "off"}
    return [Lane(0, {"jobs": total}), *(Lane(number, share) for number in range(1, count))]


def require_unchanged(request: Request, steps: RebuildOptions, baseline: Record) -> None:
    plain = RebuildOptions(steps.targets, install=False)
    if pipeline.rebuild(request, plain, Events()).build != baseline.id:
        raise Failure(
            "edited", "the checkout changed during the sweep", "Undo that to resume, or sweep anew."
        )


def main(place: str) -> None:
    temporary.enable()
    folder, events = Path(place), Events()
    order: Order = pickle.loads(files.read(folder / _ORDER))
    # The workers that time other points come first.
    os.nice(priority.LOWEST if order.request.lane else 5)
    draft: Subject | BuildkitError
    try:
        try:
            draft = _draft(order, folder, events)
        finally:
            require_unchanged(order.unchanged, order.steps, order.baseline)
    except (BuildkitError, OSError) as error:
        draft = from_os_error(error) if isinstance(error, OSError) else error
    files.write(folder / _OUTCOME, pickle.dumps(Outcome(draft, events.history, order.drafter)))


def _draft(order: Order, folder: Path, events: Events) -> Subject:
    with exclusive(order.request, events) as session, storage.logs(session):
        _share_downloads(session)
        run = Rebuilding(session, order.steps._replace(draft=True, load=False), Hooks(), Timeline(), None)
        draft = order.drafter.draft(run, folder) if order.drafter else pipeline.draft(run, folder)
        if order.steps.is_for_a_command:
            check.require_values_installable(session, draft.plan)
        b = subject.of_draft(session, draft, order.baseline, folder)
        a = subject.of_build(session, order.baseline)
        # Now, as the next point changes the overlay.
        places = differences.edited_places(session, a, b)
    hosts = {}
    with contextlib.suppress(BuildkitError):  # The replay meets it again.
        hosts = {digest: host.read(file) for digest, file in differences.new_host_code(a, b).items()}
    return b._replace(places=places, sources=subject.no_sources, hosts=hosts)


def _share_downloads(session: Session) -> None:
    """Gives a new lane what the usual work dir has downloaded, so that it needs no network."""
    own = session.project.work.fetched
    if session.request.lane and not own.exists():
        usual = Session.open(session.request._replace(lane=0), Events()).project.work.fetched
        if usual.exists():
            with temporary.beside(own) as coming:
                shutil.copytree(usual, coming, symlinks=True)

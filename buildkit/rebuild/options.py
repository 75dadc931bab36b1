"""What a rebuild is asked to do, where `watch` hooks into it, and what its steps share."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from buildkit.backends.api import Backend, BuildContext, Timeline
from buildkit.base import units
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.model import costs
from buildkit.model.draft import Instances
from buildkit.model.record import Record
from buildkit.model.replay import Replay
from buildkit.project.fingerprints import Fingerprints
from buildkit.rebuild.plan import Plan
from buildkit.rebuild.stamp import Stamp
from buildkit.session import Session
from buildkit.source import scan
from buildkit.source.scan import Scan

Result = TypeVar("Result")


class RebuildOptions(NamedTuple):
    targets: Sequence[str] = ()
    force: bool = False
    clean: bool = False
    install: bool = True
    overwrite: bool = False
    name: str | None = None
    # Whether a command will run on it as it would be installed.
    is_for_a_command: bool = False
    # Whether compiles take shortcuts, and whether the libraries are then imported to check them.
    draft: bool = False
    load: bool = True
    instances: Instances | None = None
    # Holds a build against another before it is installed, and raises if it is not right.
    judge: Callable[[Session, Record], Replay] | None = None

    @property
    def forced(self) -> str:
        return "--clean" if self.clean else "--force" if self.force else ""


class Hooks:
    def planned(self, session: Session, plan: Plan, *, idle: bool) -> None:
        """Gets the plan, before anything is said or changed."""

    def read_unrecorded(self, read: set[str]) -> None:
        """Gets the checkout's files that a draft or a failed build has read. No stored build lists them."""

    def give_up_if_obsolete(self) -> None:
        """Is called between the calls of a replay, which it may end by raising."""

    def building(self) -> contextlib.AbstractContextManager[None]:
        """A context around the backend's work, which can be given up at any moment."""
        return contextlib.nullcontext()


class StartOver(Exception):
    """Raised by a step that has learnt that the plan rested on the wrong sources, with the right scan."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan


class Rebuilding(NamedTuple):
    """One run of the pipeline."""

    session: Session
    options: RebuildOptions
    hooks: Hooks
    timeline: Timeline
    stamp: Stamp | None

    def took(self) -> str:
        return units.duration(time.time() - self.timeline.started)

    def build_context(self, plan: Plan) -> BuildContext:
        session, options = self.session, self.options
        # Not the plan's, which hold answers from before the build.
        fingerprints = Fingerprints(session.project, plan.snapshot, session.digests)
        common = (session.project, fingerprints, session.digests, session.events, self.timeline)
        known = costs.learn(session.store.records, plan.to_build())
        plain = session.confirmations.plain_sources()
        return BuildContext(*common, known, options.force, plain, options.draft, options.instances)

    def until_done(self, steps: Callable[[Scan], Result]) -> Result:
        """Takes a snapshot, and runs the steps on it until none of them starts over."""
        scan = self.session.scan()
        while True:
            try:
                return steps(scan)
            except StartOver as better:
                scan = better.scan

    @contextlib.contextmanager
    def adding_left_out_files(self, fingerprints: Fingerprints) -> Iterator[None]:
        """If the block fails for want of a file that the scan left out, starts over with that file."""
        session, events = self.session, self.session.events
        logged = len(events.transcript)
        try:
            yield
        except BuildkitError:
            named = scan.left_out_named_in(events.transcript[logged:], session.project, fingerprints.snapshot)
            if not (new := sorted((fingerprints.missed | named) - set(session.store.looked_for()))):
                self.hooks.read_unrecorded(fingerprints.consulted)
                raise
            events.say("copying", f"{some(new)}: ignored or bulky, but the build looks for it")
            session.store.note_looked_for(new)
            raise StartOver(session.scan()) from None

    def follows_the_project(self, plan: Plan) -> bool:
        """Whether the user has left the choice of targets to the project, from its first build on."""
        if self.session.project.config.targets:
            return False
        return plan.latest.is_whole if plan.latest else not self.options.targets

    def other_targets(self, plan: Plan, backend: Backend) -> list[str]:
        """The targets to build instead, after a configure: what pip would build, or else the only one."""
        everything = backend.default_targets()
        if everything and not self.options.targets and self.follows_the_project(plan):
            return everything if set(everything) != set(plan.names()) else []
        if plan.asked:
            return []
        known = backend.targets()
        if len(set(known.values())) != 1:
            hint = f"Name one, or set targets in buildkit.toml. The project has: {', '.join(sorted(known))}."
            raise UsageError("unknown-target", "no target was named", hint)
        return [next(iter(known))]

"""What a rebuild is asked to do, where `watch` hooks into it, and what its steps share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from buildkit.backends.api import Backend, BuildContext, Timeline
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.model import costs
from buildkit.model.record import Record
from buildkit.model.replay import Replay
from buildkit.project.fingerprints import Fingerprints
from buildkit.rebuild.plan import Plan
from buildkit.rebuild.stamp import Stamp
from buildkit.session import Session
from buildkit.source import scan
from buildkit.source.scan import Scan


class RebuildOptions(NamedTuple):
    targets: Sequence[str] = ()
    force: bool = False
    clean: bool = False
    install: bool = True
    overwrite: bool = False
    name: str | None = None
    # Whether compiles take shortcuts, and whether the libraries are then imported to check them.
    draft: bool = False
    load: bool = True
    # Holds a build against another before it is installed, and raises if it is not right.
    judge: Callable[[Session, Record], Replay] | None = None

    @property
    def forced(self) -> str:
        return "--clean" if self.clean else "--force" if self.force else ""


class Hooks:
    def planned(self, session: Session, plan: Plan, *, idle: bool) -> None:
        """Called before anything is said or changed."""

    def read_unrecorded(self, read: set[str]) -> None:
        """A draft, or a build that failed, has read these files of the checkout. No stored build lists them."""

    def building(self) -> contextlib.AbstractContextManager[None]:
        """Entered while the backend runs, which can be given up at any moment."""
        return contextlib.nullcontext()


class Rebuilding(NamedTuple):
    session: Session
    options: RebuildOptions
    hooks: Hooks
    timeline: Timeline
    stamp: Stamp | None

    def build_context(self, plan: Plan) -> BuildContext:
        session = self.session
        return BuildContext(
            session.project,
            # Not the plan's, which hold answers from before the build.
            Fingerprints(session.project, plan.snapshot, session.digests),
            session.digests,
            session.events,
            self.timeline,
            costs.learn(session.store.records, plan.to_build()),
            self.options.force,
            session.confirmations.plain_sources(),
            self.options.draft,
        )


# MERGED A step may learn that the plan rested on the wrong sources, or lacked its target. The rebuild then starts over.


Result = TypeVar("Result")


class StartOver(Exception):
    def __init__(self, scan: Scan) -> None:
        self.scan = scan


def until_done(run: Rebuilding, steps: Callable[[Scan], Result]) -> Result:
    """Takes a snapshot, and runs the steps on it until none of them starts over."""
    scan = run.session.scan()
    while True:
        try:
            return steps(scan)
        except StartOver as better:
            scan = better.scan


@contextlib.contextmanager
def if_files_are_left_out(run: Rebuilding, fingerprints: Fingerprints) -> Iterator[None]:
    """A build that looks for a file which the scan left out is given that file."""
    session, logged = run.session, len(run.session.events.transcript)
    try:
        yield
    except BuildkitError:
        named = scan.left_out_named_in(
            session.events.transcript[logged:], session.project, fingerprints.snapshot
        )
        if not (new := sorted((fingerprints.missed | named) - set(session.store.looked_for()))):
            run.hooks.read_unrecorded(fingerprints.consulted)
            raise
        session.events.say("copying", f"{some(new)}: ignored or bulky, but the build looks for it")
        session.store.note_looked_for(new)
        raise StartOver(session.scan()) from None


def follows_the_project(run: Rebuilding, plan: Plan) -> bool:
    """Whether the user has left the choice of targets to the project, from its first build on."""
    if run.session.project.config.targets:
        return False
    return plan.latest.is_whole if plan.latest else not run.options.targets


def other_targets(run: Rebuilding, plan: Plan, backend: Backend) -> list[str]:
    """Those to build instead, now that the project's are known: what pip would build, or else the only one."""
    everything = backend.default_targets()
    if everything and not run.options.targets and follows_the_project(run, plan):
        return everything if set(everything) != set(plan.names()) else []
    if plan.asked:
        return []
    known = backend.targets()
    if len(set(known.values())) != 1:
        hint = f"Name one, or set targets in buildkit.toml. The project has: {', '.join(sorted(known))}."
        raise UsageError("unknown-target", "no target was named", hint)
    return [next(iter(known))]

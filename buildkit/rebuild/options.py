"""What a rebuild is asked to do, where `watch` hooks into it, and what its steps share."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from buildkit.backends.api import BuildContext, Timeline
from buildkit.model import costs
from buildkit.model.record import Record
from buildkit.model.replay import Replay
from buildkit.project.fingerprints import Fingerprints
from buildkit.rebuild.idle import Stamp
from buildkit.rebuild.plan import Plan
from buildkit.session import Session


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

"""What a rebuild is asked to do, and where `watch` hooks into it."""

import contextlib
from typing import NamedTuple

from buildkit.rebuild.plan import Plan
from buildkit.session import Session


class RebuildOptions(NamedTuple):
    targets: tuple[str, ...] = ()
    force: bool = False
    clean: bool = False
    install: bool = True
    overwrite: bool = False
    name: str | None = None

    @property
    def forced(self) -> str:
        return "--clean" if self.clean else "--force" if self.force else ""


class Hooks:
    def planned(self, session: Session, found: Plan, *, idle: bool) -> None:
        """Called before anything is said or changed."""

    def failed(self, read: set[str]) -> None:
        """`read` are those of the checkout's files that the configure and the custom commands read."""

    def building(self) -> contextlib.AbstractContextManager[None]:
        """Entered while CMake and Ninja run, which can be given up at any moment."""
        return contextlib.nullcontext()

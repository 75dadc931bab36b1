"""Checks a build's accelerated objects against plain compiles, and stores what that shows."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from buildkit.audit import clean_build
from buildkit.backends.api import BuildContext
from buildkit.backends.choose import backend_for
from buildkit.base import units
from buildkit.base.elf import Malformed
from buildkit.base.errors import Failure, some
from buildkit.base.events import Events
from buildkit.binary.compare import Comparison, compare
from buildkit.model import costs
from buildkit.model.record import Compile, Record
from buildkit.project.fingerprints import Fingerprints
from buildkit.session import Session
from buildkit.source.overlay import Overlay
from buildkit.store.confirmations import Confirmation, Difference

_LINES_SHOWN = 20


class Confirmer:
    """Confirms the objects of the installed build `pinned`, and stores each result as soon as it is known.

    `session` must be exclusive. With `again`, objects that could not be compared before are tried once more.
    """

    def __init__(self, session: Session, pinned: Record, names: list[str], *, again: bool = True) -> None:
        self._session, self._pinned, self._known = session, pinned, session.confirmations
        self._targets = {name: pinned.targets[name] for name in names}
        self._pending = self._known.unchecked(self._targets.values(), again=again)
        self._failure: Failure | None = None
        # By target: what was compared in this run, and the sources that were compiled for it.
        self.compared = {name: Comparison() for name in names}
        self.compiled: dict[str, list[str]] = {name: [] for name in names}

    def run(self, clean: Mapping[str, Comparison] | None = None) -> None:
        """Confirms the pending objects, the cheapest way first. `clean` compares the targets with a clean build."""
        events = self._session.events
        for name, result in (clean or {}).items():
            if not result.differences:
                self._settle_target(name, result)
        if self._pending:
            count = units.plural(len(self._pending), "accelerated object")
            events.say("confirm", f"{count} of build {self._pinned.id}, against a plain compile")
            self._check_held()
        if self._unsettled_targets() and any(unit.object for unit in self._pending.values()):
            self._bring_back()
            self._check_held()
        if names := self._unsettled_targets():
            if clean is None:
                reason = f"the object of {self._sources()} cannot be made again"
                events.say("confirm", f"{reason}: building all of {some(names)} plainly")
                clean = clean_build.compare_with(self._session, self._pinned, names)
            for name in names:
                self.compared[name] = clean[name]
                self.compiled[name] = [unit.source for unit in self._targets[name].evidence.compiles]
                self._settle_target(name, clean[name])
        if self._failure:
            raise self._failure

    def _check_held(self) -> None:
        """Compares the pending objects that the work dir holds with plain compiles."""
        session = self._session
        context = BuildContext(session.project, session.bare_fingerprints(), session.digests, session.events)
        pending = list(self._pending.values())
        with contextlib.closing(backend_for(context).compile_plainly(pending)) as compiles:
            for unit, accelerated, plain in compiles:
                if isinstance(plain, Failure):
                    self._failure = self._failure or plain
                    del self._pending[unit.identity]
                    continue
                result = _compare(accelerated, plain)
                for name, target in self._targets.items():
                    if unit.identity in target.accelerated():
                        self.compared[name].add(result)
                        self.compiled[name].append(unit.source)
                self._settle(unit.identity, unit, result)

    def _bring_back(self) -> None:
        """Makes the pending objects again, as a rebuild would. Only its identity tells that one is the same."""
        session, project, names = self._session, self._session.project, self._unsettled_targets()
        found = clean_build.unedited(session, self._pinned, names)
        session.events.say("confirm", f"the work dir lacks the object of {self._sources()}: making it again")
        methods = {unit.method for name in names for unit in self._targets[name].evidence.compiles}
        config = replace(project.config, accelerate="kernels" if "kernels" in methods else "exact")
        snapshot = Overlay(project.work).sync(project.checkout, found.snapshot, session.events)
        known = costs.learn(session.store.records, names)
        project = replace(project, config=config)
        fingerprints = Fingerprints(project, snapshot, session.digests)
        context = BuildContext(project, fingerprints, session.digests, session.events, costs=known)
        backend = backend_for(context)
        backend.configure()
        backend.remake(list(self._pending.values()))

    def _settle_target(self, name: str, result: Comparison) -> None:
        """Gives each pending object its library's result, which does not tell where a difference came from."""
        for identity, unit in self._targets[name].accelerated().items():
            if identity in self._pending:
                self._settle(identity, unit, result)

    def _settle(self, identity: str, unit: Compile, result: Comparison) -> None:
        source, events = unit.source, self._session.events
        del self._pending[identity]
        if result.differences:
            self._known.add(identity, Difference(source, result.differences))
            text = f"{source} is not what a plain compile gives, and is compiled plainly from now on"
            events.say("differs", text)
        else:
            self._known.add(identity, Confirmation(source, result.unproven))
            events.say("confirmed" if result.same else "unproven", source)
        say_findings(events, result)

    def _unsettled_targets(self) -> list[str]:
        """The targets with pending objects, but none that is known to differ: that will be built again anyway."""
        return [
            name
            for name, target in self._targets.items()
            if self._pending.keys() & target.accelerated() and not self._known.standing([target]).differing
        ]

    def _sources(self) -> str:
        return some(sorted({unit.source for unit in self._pending.values()}))


def say_findings(events: Events, result: Comparison) -> None:
    for line in [*result.differences, *result.unproven][:_LINES_SHOWN]:
        events.say("", f"  {line}")


def _compare(accelerated: Path, plain: Path) -> Comparison:
    try:
        return compare(accelerated, plain, ("the accelerated object", "the plain object"))
    except Malformed as error:
        same = accelerated.read_bytes() == plain.read_bytes()
        return Comparison(unproven=[] if same else [error.message])

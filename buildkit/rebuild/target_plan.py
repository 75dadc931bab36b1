"""For each target: is there a stored build of exactly these inputs, and if not, what differs?"""

from typing import NamedTuple

from buildkit.base import mounts, stats
from buildkit.base.errors import some
from buildkit.model.inputs import Change, checkout_files
from buildkit.model.record import Record, Target
from buildkit.project.fingerprints import Fingerprints
from buildkit.store.builds import Store
from buildkit.store.confirmations import Confirmations


class TargetPlan(NamedTuple):
    name: str
    # A stored build of the present inputs, and its id; None if the target has to be built.
    reuse: tuple[int, Target] | None
    # Against the pinned or else the latest build of the target, which is `previous`.
    changes: list[Change]
    previous: Target | None
    # Why it has to be built, where `changes` do not say.
    reason: str = ""


class Planner:
    def __init__(self, store: Store, fingerprints: Fingerprints, confirmations: Confirmations) -> None:
        self._store = store
        self._confirmations = confirmations
        self._fingerprints = fingerprints

    def plan(self, name: str, pinned: Record | None, *, forced: str = "") -> TargetPlan:
        latest = pinned if pinned and name in pinned.targets else next(iter(self._records_of(name)), None)
        if latest is None:
            return TargetPlan(name, None, [], None, "never built")
        previous = latest.targets[name]
        changes = self.changes(previous)
        if forced := forced or previous.evidence.incomplete:
            return TargetPlan(name, None, changes or [], previous, forced)
        distrusted = self._confirmations.distrusted(previous)
        if changes == [] and self._is_whole(previous) and not distrusted:
            return TargetPlan(name, (latest.id, previous), [], previous)
        reason = "" if changes else "its stored build is damaged"
        if distrusted:
            reason = (
                f"the accelerator once gave other code for {some(distrusted)}, which is now compiled plainly"
            )
        return TargetPlan(name, self._find(name), changes or [], previous, reason)

    def changes(self, target: Target) -> list[Change] | None:
        """None if the list of its inputs is lost."""
        inputs, outside = (self._store.objects.inputs(part) for part in (target.inputs, target.outside))
        if inputs is None or outside is None:
            return None
        return self._fingerprints.changes(inputs.digests, settings=True) + self._fingerprints.changes(
            outside.digests
        )

    def is_current(self, target: Target) -> bool:
        return (
            self.changes(target) == []
            and self._is_whole(target)
            and not self._confirmations.distrusted(target)
        )

    def reads(self, plans: list[TargetPlan], source: str) -> set[str] | None:
        """The checkout's files that a source's last compile read; None if it never was compiled."""
        for target in (plan.previous for plan in plans if plan.previous):
            for number, unit in enumerate(target.evidence.compiles):
                if unit.source == source and (stored := self._store.objects.inputs(target.inputs)):
                    return set(
                        checkout_files(each for each, mask in stored.readers.items() if mask >> number & 1)
                    )
        return None

    def _find(self, name: str) -> tuple[int, Target] | None:
        records, objects = self._records_of(name), self._store.objects
        # The few inputs in the checkout rule out nearly all, so those outside it are read last.
        lists = stats.each(
            objects.inputs,
            [record.targets[name].inputs for record in records],
            remote=mounts.is_remote(objects.folder),
        )
        for record, inputs in zip(records, lists, strict=True):
            if (
                inputs
                and not record.targets[name].evidence.incomplete
                and not self._fingerprints.changes(inputs.digests, settings=True)
                and self.is_current(record.targets[name])
            ):
                return record.id, record.targets[name]
        return None

    def _records_of(self, name: str) -> list[Record]:
        return [record for record in self._store.records if name in record.targets]

    def _is_whole(self, target: Target) -> bool:
        return all(map(self._store.objects.holds, target.files.values()))

"""What a rebuild would do now. `rebuild`, `--dry-run`, `status` and the gates share it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from buildkit.backends.api import Built
from buildkit.base import mounts, stats
from buildkit.base.errors import some
from buildkit.install import package_changes
from buildkit.install.package_changes import PackagePlan
from buildkit.model.inputs import Change, checkout_files, describe
from buildkit.model.project import Project, Surroundings
from buildkit.model.record import Record, Target
from buildkit.model.snapshot import Baseline, Snapshot
from buildkit.project.fingerprints import Fingerprints
from buildkit.session import Session
from buildkit.source import baseline as baselines
from buildkit.source.scan import Scan
from buildkit.store import pins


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
    """Tells whether a stored build of a target has exactly the present inputs, and if not, what differs."""

    def __init__(self, session: Session, fingerprints: Fingerprints) -> None:
        self._store, self._confirmations = session.store, session.confirmations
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
        if changes == [] and self._store.objects.holds_all(previous) and not distrusted:
            return TargetPlan(name, (latest.id, previous), [], previous)
        reason = "" if changes else "its stored build is damaged"
        if distrusted:
            sources = some(distrusted)
            reason = f"the accelerator once gave other code for {sources}, which is now compiled plainly"
        return TargetPlan(name, self._find(name), changes or [], previous, reason)

    def is_current(self, target: Target) -> bool:
        is_whole = self.changes(target) == [] and self._store.objects.holds_all(target)
        return is_whole and not self._confirmations.distrusted(target)

    def reads(self, plans: list[TargetPlan], source: str) -> set[str] | None:
        """The checkout's files that a source's last compile read; None if it never was compiled."""
        for target in (plan.previous for plan in plans if plan.previous):
            for number, unit in enumerate(target.evidence.compiles):
                if unit.source == source and (stored := self._store.objects.inputs(target.inputs)):
                    read = (each for each, mask in stored.readers.items() if mask >> number & 1)
                    return set(checkout_files(read))
        return None

    def changes(self, target: Target) -> list[Change] | None:
        """How a target's inputs have changed; None if the list of them is lost."""
        inputs, outside = (self._store.objects.inputs(part) for part in (target.inputs, target.outside))
        if inputs is None or outside is None:
            return None
        changes = self._fingerprints.changes
        return changes(inputs.digests, settings=True) + changes(outside.digests)

    def _find(self, name: str) -> tuple[int, Target] | None:
        records, objects = self._records_of(name), self._store.objects
        targets = [record.targets[name] for record in records]
        # The few inputs in the checkout rule out nearly all, so those outside it are read last.
        remote = mounts.is_remote(objects.folder)
        lists = stats.each(objects.inputs, [target.inputs for target in targets], remote=remote)
        for record, target, inputs in zip(records, targets, lists, strict=True):
            if not inputs or target.evidence.incomplete:
                continue
            if not self._fingerprints.changes(inputs.digests, settings=True) and self.is_current(target):
                return record.id, target
        return None

    def _records_of(self, name: str) -> list[Record]:
        return [record for record in self._store.records if name in record.targets]


class Plan(NamedTuple):
    scan: Scan
    fingerprints: Fingerprints
    planner: Planner
    baseline: Baseline | None
    head: str | None
    pinned: Record | None
    asked: list[TargetPlan]
    # The pinned targets that were not asked for, and those of them whose inputs have changed.
    carried: dict[str, Target]
    stale: list[str]
    package: PackagePlan
    # The last build, if there is one.
    latest: Record | None

    @property
    def snapshot(self) -> Snapshot:
        return self.scan.snapshot

    def names(self) -> list[str]:
        return [target.name for target in self.asked]

    def to_build(self) -> list[str]:
        return [target.name for target in self.asked if not target.reuse]

    def needs_backend(self) -> bool:
        """Whether a target has to be built; or none is named yet, so that a configure must tell which there are."""
        return bool(self.to_build()) or not self.asked

    def stored_targets(self) -> dict[str, Target]:
        return self.carried | {target.name: target.reuse[1] for target in self.asked if target.reuse}

    def has_package_of(self, record: Record) -> bool:
        return self.package.digest == record.package_digest and self.package.matches(record.package_changes)

    def changed(self, project: Project) -> list[str]:
        """In words, how the checkout differs from the pinned build."""
        recorded = self.pinned.package_changes if self.pinned else {}
        before = {path: change.file and change.file.digest for path, change in recorded.items()}
        now = {path: digest for path, (digest, _) in self.package.changes.items()}
        edited = sorted({path for path, _ in before.items() ^ now.items()})
        edited = [self.package.source_of(path, project) for path in edited]
        if self.pinned and not edited and self.pinned.package_digest != self.package.digest:
            edited = [f"{project.package_dir}/"]
        inputs = describe(change for target in self.asked for change in target.changes)
        return list(dict.fromkeys([*inputs, *edited]))


def plan_rebuild(
    session: Session, names: Sequence[str], scan: Scan, *, forced: str = "", only: bool = False
) -> Plan:
    """Plans these targets, or else the config's, or else those of the last build.

    With `only`, the project has no other targets, so none is carried along.
    """
    project, store = session.project, session.store
    fingerprints = Fingerprints(project, scan.snapshot, session.digests)
    planner = Planner(session, fingerprints)
    baseline, head = baselines.find(project, scan, session.digests)
    pinned = session.pinned()
    last = pinned or _last_pinned(session)
    names = names or project.config.targets
    latest = last or next(iter(store.records), None)
    if not names and latest:
        names = list(latest.targets)
    asked = [planner.plan(name, pinned, forced=forced) for name in dict.fromkeys(names)]
    others = last.targets if last and not only else {}
    carried = {name: target for name, target in others.items() if name not in names}
    stale = [name for name, target in carried.items() if not planner.is_current(target)]
    if not pinned:
        # Into another environment, only what would be built the same there is brought along.
        carried, stale = {name: target for name, target in carried.items() if name not in stale}, []
    if project.installs_by_wheel:
        package = _stored_wheel(session, scan, asked, carried.values())
    else:
        package = package_changes.plan(session.site, store, scan.snapshot, baseline)
    package.warnings.extend(_unseen(session, scan, baseline))
    return Plan(scan, fingerprints, planner, baseline, head, pinned, asked, carried, stale, package, latest)


def after_build(session: Session, plan: Plan, built: Collection[Built]) -> Plan:
    """The plan with the wheel's files, which only the project's build can tell."""
    if not (built and session.project.installs_by_wheel):
        return plan
    outputs = {path for each in built for path in each.files}
    outputs |= {path for each in plan.stored_targets().values() for path in each.files}
    read = next(iter(built)).inputs.digests
    return plan._replace(package=package_changes.of_wheel(session.site, plan.snapshot, read, outputs))


def _stored_wheel(
    session: Session, scan: Scan, asked: list[TargetPlan], carried: Iterable[Target]
) -> PackagePlan:
    current = [target.reuse[1] for target in asked if target.reuse]
    known = [*current, *(target.previous for target in asked if target.previous)]
    stored = session.store.objects.inputs(known[0].inputs) if known else None
    outputs = {path for target in (*known, *carried) for path in target.files}
    return package_changes.of_wheel(session.site, scan.snapshot, stored.digests if stored else (), outputs)


def stored_build(session: Session, plan: Plan, targets: dict[str, Target]) -> Record | None:
    """The stored build of these targets and the checkout's package, if there is one. The pinned one comes first."""
    distrusted = session.confirmations.distrusted

    def is_it(record: Record) -> bool:
        return (
            _identities(record.targets) == _identities(targets)
            and record.baseline == plan.package.baseline
            and plan.has_package_of(record)
            and record.made_for == Surroundings.of(session.project)
            # A plain compile may give the same library again, and its record must then say how it was made.
            and all(distrusted(record.targets[name]) == distrusted(each) for name, each in targets.items())
        )

    if plan.pinned and is_it(plan.pinned):
        return plan.pinned
    return next(filter(is_it, session.store.records), None)


def whole_stored_build(session: Session, plan: Plan) -> Record | None:
    """The build of the checkout as it is, if it is stored with all its files."""
    if plan.needs_backend():
        return None
    record = stored_build(session, plan, plan.stored_targets())
    changed = [change.file for change in record.package_changes.values() if change.file] if record else []
    return record if all(map(session.store.objects.holds, changed)) else None


def _unseen(session: Session, scan: Scan, baseline: Baseline | None) -> Iterator[str]:
    """Warnings of what git knows of and the build will lack."""
    if scan.unreadable:
        yield f"{some(scan.unreadable)} cannot be listed, so the build sees nothing in it"
    absent = {path for path in scan.snapshot.not_checked_out if session.project.path_from_checkout(path)}
    if not (absent and scan.repository and baseline and baseline.installed):
        return
    if differing := sorted(absent & scan.repository.staged_changes(baseline.commit)):
        yield f"{some(differing)} differs from {baseline.name}, but is outside the sparse checkout: not installed"


def _last_pinned(session: Session) -> Record | None:
    """The build that was last pinned for this Python, as by a container that is gone."""
    notes = (note for note in pins.notes(session.store) if note.python == session.project.python.executable)
    return next(filter(None, (session.store.record(note.builds[-1]) for note in notes)), None)


def _identities(targets: dict[str, Target]) -> dict[str, object]:
    return {name: (target.files, target.inputs, target.outside) for name, target in targets.items()}

"""The seven gates, in order, up to the first that fails."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from buildkit.base.errors import Failure, UsageError, suggest
from buildkit.builds import kernels
from buildkit.cluster.gates import Verdicts
from buildkit.cluster.messages import JudgeFiles, JudgeProcesses
from buildkit.install import package_changes, probe
from buildkit.install.processes import Process
from buildkit.measure import serving
from buildkit.model.gate import NAMES, Finding, Gate, conclude
from buildkit.model.inputs import describe, is_in_checkout
from buildkit.model.record import Record
from buildkit.rebuild.plan import plan_rebuild
from buildkit.session import Session
from buildkit.verify import built, installed, jit, launches, log, service
from buildkit.verify.service import Services

_WORKERS_END_S = 30


class GateOptions(NamedTuple):
    """What the gates are given to judge."""

    targets: Sequence[str] = ()
    ops: Sequence[str] = ()
    pids: Sequence[int] = ()
    port: int | None = None
    idle: bool = False
    logs: Sequence[Path] = ()
    traces: Sequence[Path] = ()
    kernels: Sequence[str] = ()
    expect: Mapping[str, str] = {}
    results: Sequence[Path] = ()
    require: int = 0
    # Whether to take the pinned build as it was stored, whatever the checkout holds.
    pinned: bool = False


class GatesReport(Struct, frozen=True):
    build: int | None
    gates: list[Gate]


class Verification:
    """Judges the gates one by one. After a failure, `judge` does nothing."""

    def __init__(self, session: Session, options: GateOptions, *, against: Record | None = None) -> None:
        """Prepares to judge the pinned build. If it is compared `against` another, the checkout does not count."""
        self.session, self.options, self._against = session, options, against
        self.record = None if session.site.interrupted() else session.pinned()
        self.as_stored = options.pinned or against is not None
        self.failed: Gate | None = None
        self._gates: dict[int, Gate] = {}
        self._idle: list[Finding] = []
        # The variables by which a service that buildkit starts gets caches of its own.
        self.own_caches: dict[str, str] = {}
        pinned = self.record.targets if self.record else {}
        for name in options.targets if pinned else ():
            if name not in pinned:
                message = f"the pinned build has no target '{name}'"
                raise UsageError("unknown-target", message, suggest(name, pinned))
        self._targets = {name: pinned[name] for name in options.targets or pinned if name in pinned}
        # Those that a service must have loaded. One that was only carried along may be of no use to it.
        names = options.targets or session.project.config.targets or (self.record and self.record.built)
        self._loaded = [name for name in names or pinned if name in self._targets]

    @property
    def gates(self) -> list[Gate]:
        why = f"not run: gate {self.failed.number} failed" if self.failed else "not run"
        numbers = range(1, len(NAMES) + 1)
        return [self._gates.get(number) or conclude(number, [Finding("unproven", why)]) for number in numbers]

    def judge(self, number: int, *parts: Iterable[Finding]) -> None:
        """Concludes a gate from its findings. After a failure they are not read, so a generator does no work."""
        if self.failed is None:
            gate = self._gates[number] = conclude(number, itertools.chain(*parts))
            if gate.status == "fail" or (gate.status == "unproven" and number <= self.options.require):
                self.failed = gate

    def failure(self, **details: object) -> Failure | None:
        if gate := self.failed:
            outcome = "failed" if gate.status == "fail" else "is unproven, and required"
            message = f"gate {gate.number} ({gate.name}) {outcome}: {gate.evidence[0]}"
            return Failure("gate", message, gate.hint, **details)
        return None

    def judge_build(self) -> None:
        """Judges gates 1 to 4."""
        session, record, targets = self.session, self.record, self._targets
        project, site, store = session.project, session.site, session.store
        if record is None:
            self.judge(1, [built.unpinned(site, store)])
            return
        if session.cluster:
            session.cluster.start()
        with installed.probing(project, targets) as answers:
            edited, outdated = (None, []) if self.as_stored else self._differences()
            if self.options.pinned and project.editable:
                # There, the Python files that run are the checkout's.
                digest = package_changes.digest(session.scan().snapshot, project)
                edited = None if digest == record.package_digest else [f"{project.package_dir}/"]
            is_latest = record.id == store.ids()[0]
            self.judge(1, built.source(site, record, edited, is_latest=is_latest))
            compiled = built.compiled(site, store, record, targets, outdated)
            self.judge(2, compiled, built.confirmed(session.confirmations, record, targets))
            if self.failed:
                return
            ops = list(self.options.ops)
            there = Verdicts(session, record, JudgeFiles(list(targets), ops))
            self.judge(3, installed.install(site, store, record, targets, answers), there.findings(3))
            self.judge(4, installed.ops(project, targets, ops, answers), there.findings(4))

    def judge_idle(self) -> None:
        project = self.session.project
        port = self.options.port or project.config.service.port
        if not self.failed:
            # In a comparison, Ray is still ending the workers of the run before.
            there = self._processes_there(is_idle=True, patience_s=_WORKERS_END_S if self._against else 0)
            self._idle = there.with_processes_here(self._services().idle(port, project.preset.device.nodes))
            self.judge(5, self._idle, self._run_time_code([]))

    def judge_running(self, pids: Sequence[int], port: int | None) -> None:
        if not self.failed:
            before = [finding._replace(text=f"before the start: {finding.text}") for finding in self._idle]
            there = self._processes_there(is_named=bool(pids or port))
            services = self._services()
            everywhere = there.with_processes_here(services.running(pids, port, there.doubt))
            self.judge(5, before, everywhere, self._run_time_code(services.members))

    def _run_time_code(self, services: Sequence[Process]) -> Iterator[Finding]:
        assert self.record
        env = self.session.project.service_env | self.own_caches
        return jit.judge(self.session, self.record, env, services)

    def _differences(self) -> tuple[list[str], list[str]]:
        """How the checkout differs from the pinned build, and how all its other inputs do."""
        project = self.session.project
        found = plan_rebuild(self.session, list(self._targets), self.session.scan())
        changes = [change for target in found.asked for change in target.changes]
        outside = [change for change in changes if not is_in_checkout(change.input)]
        inside = describe(change for change in changes if is_in_checkout(change.input))
        lost = [
            f"the list of inputs of {plan.name} is lost"
            for plan in found.asked
            if plan.previous and found.planner.changes(plan.previous) is None
        ]
        edited = list(dict.fromkeys([*inside, *found._replace(asked=[]).changed(project), *lost]))
        # A container that only serves may have no SDK to compare with.
        return edited, describe(outside) if project.toolchain.sdk or not project.preset.sdk else []

    def _services(self) -> Services:
        pin, record = self.session.site.pin, self.record
        assert pin and record
        return service.of_build(self.session, record, list(self._targets), self._loaded, pin.installed_at)

    def _processes_there(self, **how: Any) -> Verdicts:
        assert self.record
        return Verdicts(self.session, self.record, JudgeProcesses(list(self._targets), self._loaded, **how))

    def dispatch(self, options: GateOptions, since: float) -> Iterator[Finding]:
        """Gate 6: the logs and traces show that the edited code ran. Those from before `since` prove nothing."""
        config = self.session.project.config.service
        for path in options.logs:
            yield from log.judge(path, config.marker, options.expect, since, config.marker_env)
        if options.traces:
            yield from launches.judge(options.traces, self._wanted(options), since)
        if not options.logs and not options.traces:
            fix = f"Give --log with {config.marker} lines, or --trace."
            yield Finding("unproven", "there is no marker line or trace to judge", fix)

    def _wanted(self, options: GateOptions) -> launches.Wanted:
        assert self.record
        config = self.session.project.config
        on_cpu = not any(t.evidence.archs or t.evidence.arch_unproven for t in self._targets.values())
        changed: list[str] = []
        if not options.kernels and not on_cpu:
            with contextlib.suppress(Failure):
                changed = kernels.changed(self.session, self.record, self._targets, self._against)
        ops = options.ops or [op for name in self._targets for op in config.ops.get(name, [])]
        expect = {key: value for key, value in options.expect.items() if key in launches.KEYS}
        names = self._qualified(options.kernels) if on_cpu else options.kernels
        return launches.Wanted(names, changed, self._qualified(ops), on_cpu, expect)

    def _qualified(self, ops: Sequence[str]) -> list[str]:
        """The extension's ops as a trace names them: `rms_norm` must not pass for `aten::rms_norm`."""
        own = [op for target in self._targets.values() for op in target.evidence.ops]
        return [(probe.match_op(op, own) or [op])[0].partition(".")[0] for op in ops]

    def results(self, options: GateOptions, since: float) -> Iterator[Finding]:
        for path in options.results:
            yield from serving.judge(path, self.session.project.config.results, since)
        if not options.results:
            yield Finding("unproven", "there are no results to judge", "Give --results.")


def verify(session: Session, options: GateOptions) -> Verification:
    found = Verification(session, options)
    with session.leaving_the_cluster():
        found.judge_build()
        if options.idle:
            found.judge_idle()
        else:
            found.judge_running(options.pids, options.port)
    since = session.site.pin.installed_at if session.site.pin else 0
    found.judge(6, found.dispatch(options, since))
    found.judge(7, found.results(options, since))
    return found

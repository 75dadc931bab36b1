"""Compares two stored builds under a command. For a service it installs them in turn, and puts the pin back."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from buildkit.base import documents, process
from buildkit.base.errors import UsageError
from buildkit.base.events import Events
from buildkit.builds import history, switch
from buildkit.cluster import installs
from buildkit.measure import benchmark, noise, turns
from buildkit.model.record import Pin, Record
from buildkit.project.resolve import Request
from buildkit.session import Session, taken_over
from buildkit.verify import run
from buildkit.verify.gates import GateOptions, Verification

_SERVICE_RUNS = 3


class ComparedRun(run.RunReport, frozen=True):
    ok: bool


class CompareReport(msgspec.Struct, frozen=True):
    a: int
    b: int
    runs: list[ComparedRun]
    # Empty if a run failed: the runs stop there.
    metrics: dict[str, noise.MetricChange]
    # For "a" and for "b", the sources whose accelerated objects no plain compile has confirmed.
    unconfirmed: dict[str, list[str]]


def compare(
    request: Request,
    events: Events,
    words: tuple[str, str],
    options: GateOptions,
    workload: Sequence[str],
    runs: int | None,
    on_run: Callable[[run.RunOutcome], None] = lambda outcome: None,
) -> CompareReport:
    """Runs the workload on both builds in turn. All that can be refused is, before anything is installed."""
    session = Session.open(request, events, need_toolchain=False)
    if not has_service(session, options):
        builds, report = _chosen(session, words, options)
        a, b = (benchmark.Version.of_build(session, each) for each in builds)
        done, metrics = benchmark.alternate(session, a, b, workload, options.results, runs)
        report.runs.extend(ComparedRun(builds[side].id, [], numbers, None, ok=True) for side, numbers in done)
        return msgspec.structs.replace(report, metrics=metrics)
    pairs = runs or _SERVICE_RUNS

    def measure(side: int) -> dict[str, float]:
        session.events.say("compare", f"run {len(report.runs) + 1} of {2 * pairs}: build {builds[side].id}")
        switch.install(session, builds[side])
        session.site.reload()
        outcome = run.run(session, options, workload, against=builds[1 - side])
        on_run(outcome)
        report.runs.append(ComparedRun(**msgspec.structs.asdict(outcome.report()), ok=outcome.run.ok))
        if outcome.failure:
            outcome.failure.details |= msgspec.structs.asdict(report)
            raise outcome.failure
        return outcome.run.metrics

    with _guardian(session) as guard, taken_over(session) as session:
        builds, report = _chosen(session, words, options)
        _require_ready(session, options)
        original = session.site.pin
        guard(["use", str(original.build)] if original else ["restore"])
        try:
            metrics = noise.of_runs(*turns.take(measure, turns.alternating(pairs)))
        finally:
            with _uninterrupted():
                _put_back(session, original)
                guard([])
    return msgspec.structs.replace(report, metrics=metrics)


def has_service(session: Session, options: GateOptions) -> bool:
    """Whether the command needs the service. The gates judge one, so asking for them is asking for one."""
    return bool(session.project.config.service.command or options.require or options.traces or options.expect)


def _chosen(session: Session, words: Sequence[str], gates: GateOptions) -> tuple[list[Record], CompareReport]:
    """The two builds, and a report with no run yet. One that differs from a plain compile is refused."""
    a, b = builds = [session.store.find(word) for word in words]
    for record in builds:
        switch.require_usable(session, record)
    unconfirmed = {}
    for side, record in (("a", a), ("b", b)):
        judged = (each for name, each in record.targets.items() if name in (gates.targets or record.targets))
        unconfirmed[side], differing = session.confirmations.standing(judged)
        if failure := history.differing_failure(record, differing):
            raise failure
    return builds, CompareReport(a.id, b.id, [], {}, unconfirmed)


def _require_ready(session: Session, options: GateOptions) -> None:
    run.require_service(session.project.config.service)
    original = session.pinned()
    if session.site.pin and not original:
        message = "the pinned build is not in this checkout's store, so it could not be put back"
        raise UsageError("unknown-build", message, "Run `buildkit rebuild` or `buildkit restore` first.")
    if original:
        switch.require_usable(session, original)
        idle = Verification(session, options)
        idle.judge_idle()
        if failure := idle.failure(gates=idle.gates):
            raise failure


def _put_back(session: Session, original: Pin | None) -> None:
    site = session.site
    site.reload()
    if original is None:
        with installs.restoring(session):
            session.installer().restore()
        return
    record = session.store.find(str(original.build))
    with installs.installing(session, record, overwrite=False):
        session.installer().install(record)
    with site.locked():
        assert site.pin
        # So that `rollback` goes where it would have gone.
        pin = msgspec.structs.replace(site.pin, history=original.history, digests=original.digests)
        documents.save(site.pin_path, pin)
        session.installer().notes.write(pin)
    session.events.say("install", f"build {original.build} is pinned again")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Has a second Ctrl-C wait until the block is over."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _guardian(session: Session) -> Iterator[Callable[[list[str]], None]]:
    """A shell that outlives a kill -9 of buildkit, and then runs the command that it was last told."""
    project = session.project
    config = ["--config", str(project.config_file)] if project.config_file else []
    # A flag may have chosen the environment.
    env = {**os.environ, "BUILDKIT_PYTHON": project.python.executable}
    script = 'while read -r line; do last=$line; done; [ -z "$last" ] || exec "$@" $last'
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "buildkit", "-C", os.getcwd(), *config]
    quiet = subprocess.DEVNULL
    with process.started(
        command, cwd=Path("/"), env=env, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
    ) as sh:
        try:
            yield lambda arguments: print(*arguments, file=sh.stdin, flush=True)
        finally:
            sh.communicate()

"""A gated benchmark: start the service, prove what it runs, run the workload, and keep the evidence."""

import itertools
import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base import documents, files, process, secrets
from buildkit.base.errors import BuildkitError, Failure, UsageError
from buildkit.base.events import Activity
from buildkit.base.secrets import redact
from buildkit.base.units import duration
from buildkit.builds import unconfirmed
from buildkit.model.config import ServiceConfig
from buildkit.model.gate import Finding, Run
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.store.builds import RUN, Store
from buildkit.verify import launches, log, results, server
from buildkit.verify.gates import GateOptions, GatesReport, Verification


class RunReport(GatesReport, frozen=True):
    metrics: dict[str, float]
    folder: Path | None


class RunOutcome(NamedTuple):
    run: Run
    # Where its evidence is kept; None if the service was never started.
    folder: Path | None
    failure: BuildkitError | None

    def report(self) -> RunReport:
        return RunReport(self.run.build or None, self.run.gates, self.run.metrics, self.folder)


def check_service(service: ServiceConfig) -> dict[str, str]:
    """The variables that switch the marker on."""
    if not service.command or not service.port:
        hint = 'In buildkit.toml, set [service] command = "vllm serve ..." and port = 8000.'
        raise UsageError("config", "there is no service to start", hint)
    settings = [setting.partition("=") for setting in service.marker_env.split()]
    return {name: value if equals else "1" for name, equals, value in settings}


def run(
    session: Session, options: GateOptions, workload: Sequence[str], *, against: Record | None = None
) -> RunOutcome:
    """The session must be exclusive, so that nothing is installed meanwhile."""
    service, started = session.project.config.service, time.time()
    env = {**session.project.service_env, "PYTHONUNBUFFERED": "1", **check_service(service)}
    if not shutil.which(workload[0], path=env.get("PATH")):
        raise UsageError(
            "missing-tool", f"cannot run {workload[0]}", "Give the workload's program after `--`."
        )
    secrets.learn_from_command(f"{service.command} {' '.join(workload)}")
    found = _judge_before_start(session, options, against)
    if found.record and not (found.failed or found.as_stored) and _confirm(session, found.record, options):
        # Gate 2 reports what was found, and the machine may have changed meanwhile.
        found = _judge_before_start(session, options, against)
    folder, metrics, problem = None, {}, None
    if found.record and not found.failed:
        folder = _new_folder(session.store, found.record.id)
        workload, options = _saving_results(workload, options, folder)
        try:
            seconds = _serve(found, env, workload, folder)
            metrics = _judge(found, options, folder, started) | {"workload_seconds": seconds}
        except BuildkitError as error:
            problem = error
    failure = problem or found.failure()
    record = Run(
        build=found.record.id if found.record else 0,
        started=started,
        service=redact(service.command or ""),
        workload=redact(process.quote(workload)),
        ok=failure is None,
        gates=found.gates,
        metrics={} if failure else metrics,
        error=redact(problem.message) if problem else None,
    )
    if folder:
        documents.save(folder / RUN, record)
    return RunOutcome(record, folder, failure)


def _judge_before_start(session: Session, options: GateOptions, against: Record | None) -> Verification:
    found = Verification(session, options, against=against)
    found.judge_build()
    found.judge_idle()
    return found


def _confirm(session: Session, record: Record, options: GateOptions) -> bool:
    """Whether there was anything to try. A container that only serves may have nothing to compile with."""
    names, known, project = list(options.targets or record.targets), session.confirmations, session.project
    targets = [record.targets[name] for name in names]
    tried = bool(known.unchecked(targets) and (project.toolchain.sdk or not project.preset.sdk))
    if tried:
        from buildkit.rebuild.confirm import Confirmer

        try:
            Confirmer(session, record, names, again=False).run()
        except BuildkitError as error:
            session.events.warn(error.message)
    if sources := known.standing(targets).unconfirmed:
        session.events.warn(unconfirmed.remark(record.id, sources))
    return tried


def _new_folder(store: Store, build: int) -> Path:
    for number in itertools.count(1):
        folder = store.build_folder(build) / "runs" / str(number)
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


def _saving_results(
    workload: Sequence[str], options: GateOptions, folder: Path
) -> tuple[Sequence[str], GateOptions]:
    """`vllm bench serve` is told where to save its results, unless the user has said so."""
    if options.results or ("bench", "serve") not in itertools.pairwise(workload):
        return workload, options
    words = [part for word in workload for part in word.replace("--result_", "--result-", 1).split("=", 1)]
    given = dict(itertools.pairwise(words))
    if name := given.get("--result-filename"):
        path, more = Path(given.get("--result-dir", ""), name), []
    else:
        path = folder / "results.json"
        more = ["--result-filename", str(path)]
    saves = "--save-result" in workload or "--append-result" in workload
    return [*workload, *([] if saves else ["--save-result"]), *more], options._replace(results=[path])


def _serve(found: Verification, env: dict[str, str], workload: Sequence[str], folder: Path) -> float:
    """Returns how long the workload took."""
    project, events = found.session.project, found.session.events
    service, start = project.config.service, time.time()
    assert service.command
    with server.serving(
        service.command, project.service_dir or project.checkout, env, folder / "service.log"
    ) as live:
        events.say("service", f"starting, with its log in {live.log}")
        events.progress([Activity("waiting for the service", start)])
        try:
            live.wait_until_ready(service)
        finally:
            events.progress([])
        events.say("service", f"ready on port {service.port} after {duration(time.time() - start)}")
        found.judge_running([], service.port)
        live.require_own_port(service)
        if found.failed:
            return 0
        events.say("workload", shlex.join(workload))
        start = time.monotonic()
        # Standard output is kept for the report.
        with process.started(
            workload, env=project.service_env, stdout=sys.stderr.fileno(), stderr=None
        ) as child:
            code = child.wait()
        seconds = time.monotonic() - start
        if code:
            message = f"the workload {process.describe_exit(code)}"
            raise Failure("workload", message, f"See its output above, and {live.log}.")
        # An engine may have died, or been replaced, under the load.
        found.judge_running([], service.port)
    events.say("service", "stopped")
    return seconds


def _judge(found: Verification, options: GateOptions, folder: Path, started: float) -> dict[str, float]:
    """Gates 6 and 7, once the service has ended and so has written everything. Returns the figures."""
    service_log, marker = folder / "service.log", found.session.project.config.service.marker
    # Without a marker in the source, the log is no evidence either way.
    only_in_log = options.expect.keys() - (launches.KEYS if options.traces else ())
    if only_in_log or log.has_marker(service_log, marker):
        options = options._replace(logs=[service_log])
    found.judge(6, lambda: _unwritten(options.traces, started) or found.dispatch(options, started))
    found.judge(7, lambda: _unwritten(options.results, started) or found.results(options, started))
    for number, path in enumerate(options.results, 1):
        if path.parent != folder and _is_written(path, started):
            files.write(
                folder / ("results.json" if number == 1 else f"results-{number}.json"), path.read_bytes()
            )
    return (
        {} if found.failed or not options.results else results.metrics(results.read(options.results[-1])[-1])
    )


def _is_written(path: Path, since: float) -> bool:
    return any(
        os.path.isfile(file) and file.stat().st_mtime >= since for file in (path, *path.rglob("*.json*"))
    )


def _unwritten(paths: Sequence[Path], since: float) -> list[Finding]:
    fix = "Have the workload or the service save it there."
    return [
        Finding("fail", f"this run did not write {path}", fix)
        for path in paths
        if not _is_written(path, since)
    ]

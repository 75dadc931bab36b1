"""A gated benchmark: start the service, prove what it runs, run the workload, and keep the evidence."""

import contextlib
import ctypes
import http.client
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base import documents, files, process, secrets
from buildkit.base.errors import BuildkitError, Failure, UsageError
from buildkit.base.events import Activity
from buildkit.base.secrets import redact
from buildkit.base.units import duration
from buildkit.builds import history
from buildkit.install.processes import Process, ProcessTable, listening
from buildkit.measure import evidence, serving
from buildkit.model.config import ServiceConfig
from buildkit.model.gate import Finding, Run
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.store.builds import RUN
from buildkit.verify import jit, launches, log
from buildkit.verify.gates import GateOptions, GatesReport, Verification

_SET_CHILD_SUBREAPER = 36
# vLLM needs a few seconds to release the card and write its traces.
_GRACE_S, _KILL_WAIT_S = 15, 30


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


def require_service(service: ServiceConfig) -> dict[str, str]:
    """Requires a [service], and returns the variables that switch its marker on."""
    if not service.command or not service.port:
        hint = 'In buildkit.toml, set [service] command = "vllm serve ..." and port = 8000.'
        raise UsageError("config", "there is no service to start", hint)
    settings = [setting.partition("=") for setting in service.marker_env.split()]
    return {name: value if equals else "1" for name, equals, value in settings}


def run(
    session: Session, options: GateOptions, workload: Sequence[str], *, against: Record | None = None
) -> RunOutcome:
    """Judges all seven gates around a workload. The session must be exclusive, so that nothing is installed."""
    service, started = session.project.config.service, time.time()
    env = {**session.project.service_env, "PYTHONUNBUFFERED": "1", **require_service(service)}
    if not shutil.which(workload[0], path=env.get("PATH")):
        hint = "Give the workload's program after `--`."
        raise UsageError("missing-tool", f"cannot run {workload[0]}", hint)
    secrets.learn_from_command(f"{service.command} {' '.join(workload)}")
    found = _judge_before_start(session, options, against)
    if found.record and not (found.failed or found.as_stored) and _confirm(session, found.record, options):
        # Gate 2 reports what was found, and the machine may have changed meanwhile.
        found = _judge_before_start(session, options, against)
    folder, metrics, problem = None, {}, None
    if found.record and not found.failed:
        folder = _new_folder(session.store.build_folder(found.record.id) / "runs")
        workload, options = _saving_results(workload, options, folder)
        try:
            seconds = _serve(found, env | found.own_caches, workload, folder)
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
    found.own_caches = jit.own_caches(session, found.record) if found.record else {}
    found.judge_idle()
    return found


def _confirm(session: Session, record: Record, options: GateOptions) -> bool:
    """Confirms the accelerated objects, and says whether it tried. A container that only serves may have no SDK."""
    names, known, project = list(options.targets or record.targets), session.confirmations, session.project
    targets = [record.targets[name] for name in names]
    tried = bool(known.unchecked(targets) and (project.toolchain.sdk or not project.preset.sdk))
    if tried:
        from buildkit.audit.confirm import Confirmer

        try:
            Confirmer(session, record, names, again=False).run()
        except BuildkitError as error:
            session.events.warn(error.message)
    if sources := known.standing(targets).unconfirmed:
        session.events.warn(history.unconfirmed_remark(record.id, sources))
    return tried


def _new_folder(runs: Path) -> Path:
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (runs / str(number)).mkdir(parents=True)
            break
    return runs / str(number)


def _saving_results(
    workload: Sequence[str], options: GateOptions, folder: Path
) -> tuple[Sequence[str], GateOptions]:
    """Tells `vllm bench serve` where to save its results, unless the user has said so."""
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
    """Runs the workload on the service, with gate 5 before and after. Returns how long it took."""
    project, events = found.session.project, found.session.events
    service, start = project.config.service, time.time()
    with _started(service, project.service_dir or project.checkout, env, folder / "service.log") as live:
        events.say("service", f"starting, with its log in {live.log}")
        events.progress([Activity("waiting for the service", start)])
        try:
            live.wait_until_ready()
        finally:
            events.progress([])
        events.say("service", f"ready on port {service.port} after {duration(time.time() - start)}")
        found.judge_running([], service.port)
        live.require_own_port()
        if found.failed:
            return 0
        events.say("workload", shlex.join(workload))
        start = time.monotonic()
        stdout = sys.stderr.fileno()  # Ours is kept for the report.
        with process.started(workload, env=project.service_env, stdout=stdout, stderr=None) as child:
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
    found.judge(6, _unwritten(options.traces, started) or found.dispatch(options, started))
    found.judge(7, _unwritten(options.results, started) or found.results(options, started))
    for number, path in enumerate(options.results, 1):
        if path.parent != folder and _is_written(path, started):
            name = "results.json" if number == 1 else f"results-{number}.json"
            files.write(folder / name, path.read_bytes())
    if found.failed or not options.results:
        return {}
    return serving.metrics(serving.read_results(options.results[-1])[-1])


def _is_written(path: Path, since: float) -> bool:
    return any(os.path.isfile(f) and f.stat().st_mtime >= since for f in (path, *path.rglob("*.json*")))


def _unwritten(paths: Sequence[Path], since: float) -> list[Finding]:
    fix = "Have the workload or the service save it there."
    missing = (path for path in paths if not _is_written(path, since))
    return [Finding("fail", f"this run did not write {path}", fix) for path in missing]


class _Server(NamedTuple):
    """The service that a run has started."""

    config: ServiceConfig
    child: "subprocess.Popen[str]"
    log: Path
    # The children that buildkit had before.
    others: set[int]

    def processes(self) -> list[Process]:
        """All that descend from buildkit since the start: as a subreaper, it adopts those that detach."""
        table = ProcessTable()
        roots = (each for each in table if each.parent == os.getpid() and each.pid not in self.others)
        return [member for root in roots for member in table.tree(root)]

    def wait_until_ready(self) -> None:
        service = self.config
        deadline = time.monotonic() + service.timeout
        while not _answers(service):
            code = self.child.poll()
            if code or (code == 0 and not self.processes()):
                raise self.failure(f"the service {process.describe_exit(code)} before it was ready")
            if time.monotonic() > deadline:
                page = f"{service.ready} on port {service.port}"
                hint = "Correct port or ready under [service], or raise timeout. "
                raise self.failure(f"{page} did not answer 200 in {service.timeout:g} s", hint)
            time.sleep(0.1)

    def require_own_port(self) -> None:
        """Fails if another process has taken the port since it was seen to be free."""
        sockets = listening(self.config.port)
        if not any(sockets & (each.open_files or set()) for each in self.processes()):
            raise self.failure(f"port {self.config.port} is served by a process that buildkit did not start")

    def failure(self, message: str, hint: str = "") -> Failure:
        tail = evidence.tail(self.log).strip()
        return Failure("service", f"{message}:\n{tail}" if tail else message, f"{hint}Its log is {self.log}.")

    def stop(self) -> None:
        start, asked = time.monotonic(), set()
        while alive := self.processes():
            waited = time.monotonic() - start
            if waited > _GRACE_S + _KILL_WAIT_S:
                message = f"{alive[0]} does not end, even on SIGKILL"
                raise Failure("service", message, "It is stuck in a driver or on a disk: see `dmesg`.")
            for each in alive:
                if waited > _GRACE_S or each.pid not in asked:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(each.pid, signal.SIGKILL if waited > _GRACE_S else signal.SIGTERM)
                    asked.add(each.pid)
            time.sleep(0.05)


@contextlib.contextmanager
def _started(service: ServiceConfig, cwd: Path, env: dict[str, str], log: Path) -> Iterator[_Server]:
    """Starts the service, and afterwards ends all that it started and nothing else."""
    assert service.command
    others = {each.pid for each in ProcessTable() if each.parent == os.getpid()}
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = ["sh", "-c", service.command]
    with open(log, "wb") as out, process.started(command, cwd=cwd, env=env, stdout=out, stderr=out) as child:
        server = _Server(service, child, log, others)
        try:
            yield server
        finally:
            server.stop()
            # vLLM logs its arguments, and the log is kept on a disk that others may read.
            with open(log, "rb") as stream, files.replacing(log) as masked:
                for block in evidence.blocks(stream):
                    masked.write(os.fsencode(redact(os.fsdecode(block))))


def _answers(service: ServiceConfig) -> bool:
    connection = http.client.HTTPConnection("localhost", service.port, timeout=5)
    try:
        if not service.ready:
            connection.connect()
            return True
        connection.request("GET", "/" + service.ready.lstrip("/"))
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()

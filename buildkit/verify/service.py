"""Gate 5: the live processes run the pinned bytes, or none is in the way of a benchmark."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from buildkit.base.errors import some
from buildkit.cluster import gates
from buildkit.cluster.gates import Span
from buildkit.install import loaded, processes
from buildkit.install.loaded import Extension
from buildkit.install.processes import Process, ProcessTable
from buildkit.model.gate import NOT_LOADED, Finding
from buildkit.model.record import Record
from buildkit.session import Session

_RESTART = "Restart the service, and recapture its graphs."
_PERMISSION = "Run buildkit as the service's user, or as root."
_TITLE = re.compile(r"(?!ray::)(\S+)::(EngineCore|Worker|DPCoordinator|APIServer)")
_RAY_WORKER = re.compile(r"ray::(RayWorker|\w*EngineCoreActor)")
_RAYLET = re.compile(r"\S*/raylet ")
_SPAWNED = "multiprocessing.spawn"
# They keep a card open without computing on it.
_MONITORS = re.compile(
    r"(\S*/)?(nvidia-persistenced|nv-hostengine|nv-fabricmanager|dcgm-exporter|nvtop|\w+-smi)\b"
)


def of_build(
    session: Session, record: Record, targets: Sequence[str], wanted: Sequence[str], installed_at: float
) -> "Services":
    """The processes, seen against a build. `wanted` are those of the targets that a service must have loaded."""
    project, store, pin = session.project, session.store, session.site.pin
    libraries = (path for name in targets for path in record.targets[name].libraries)
    paths = {str(project.installed_at(path)): path for path in libraries}

    def known(library: str) -> Iterator[tuple[int, Path]]:
        # The build that was pinned last is the likeliest, among several with one binary.
        for each in [*filter(None, map(store.record, pin.history[-1:] if pin else [])), *store.records]:
            if file := each.outputs().get(paths[library]):
                yield each.id, store.objects.path(file.sha256)

    placed = pin.files if pin else record.installs()
    others = [str(project.installed_at(path)) for path in placed if path not in record.outputs()]
    if project.python.library_folder:
        others += map(str, Path(project.python.package_folder or "").rglob("*.py"))
    own = [str(project.installed_at(path)) for name in wanted for path in record.targets[name].libraries[:1]]
    return Services(Extension(list(paths), str(project.package_place), installed_at, known, others), own)


class Services:
    """The processes, and how to tell this package's services, engines and benchmark drivers among them."""

    def __init__(self, extension: Extension, wanted: Sequence[str]) -> None:
        self.table, self.extension = ProcessTable(), extension
        self.wanted = wanted  # The libraries that a service must have loaded.
        # The processes that were judged as the service's.
        self.members: list[Process] = []
        package = os.path.basename(extension.package)
        self._prefixes = {"VLLM", package.upper(), os.environ.get("VLLM_PROCESS_NAME_PREFIX")}
        # Anchored at the program: an editor, a shell or buildkit itself may have these words as arguments.
        program = r"(\S*python[\d.]* (-[a-zA-Z] )*)?(\S*/)?"
        name = f"(vllm|{re.escape(package)})"
        self._server = re.compile(rf"{program}{name}( serve|\.entrypoints\.(\S*server|cli\.main serve))\b")
        self._driver = re.compile(rf"{program}({name}(\.entrypoints\.cli\.main)? bench\b|benchmark_\w+\.py)")

    def running(
        self, pids: Sequence[int], port: int | None, doubt: Callable[[Span], Finding | None] = Span.unseen
    ) -> Iterator[Finding]:
        """Judges the live service. `doubt` says what is left unproven by a sign that it spans nodes."""
        roots = [self.table.by_pid[pid] for pid in pids if pid in self.table.by_pid]
        for pid in set(pids) - self.table.by_pid.keys():
            yield Finding("fail", f"there is no process {pid}", "Start the service, and name its pid.")
        if port:
            sockets = processes.listening(port)
            listeners = self.table.holding(sockets)
            roots += listeners
            if not sockets:
                fix = "Start the service, or correct the port."
                yield Finding("fail", f"nothing listens on port {port}", fix)
            elif sockets - {file for process in listeners for file in process.open_files or ()}:
                text = f"a process that we may not look at listens on port {port}"
                yield Finding("unproven", text, _PERMISSION)
        findings = self._judge(roots)
        suspects = [process for root in roots for process in self.table.tree(root)]
        suspects += (p for p in self.table if self._maps(p) or (not roots and self._is_service(p)))
        suspects = list(dict.fromkeys(suspects))
        self.members = [p for p in suspects if p in roots or self._maps(p) or self._is_service(p)]
        doubts = (doubt(span) for process in suspects for span in self._spans(process))
        # One process for each fix will do.
        findings += {each.fix: each for each in reversed(list(filter(None, doubts)))}.values()
        yield from findings or ([] if (pids or port) and not roots else [NOT_LOADED])

    def below_raylet(self, sibling: Process, *, is_named: bool) -> list[Finding]:
        """Judges a node, where the named service is the engines and workers that Ray started beside `sibling`."""
        raylet = self._raylet_above(sibling.pid)
        started = self.table.tree(raylet) if raylet and is_named else []
        return self._judge(list(filter(self._is_engine, started)))

    def _judge(self, roots: Sequence[Process]) -> list[Finding]:
        service = {process.pid: process for root in roots for process in self.table.tree(root)}
        findings = list(self._orphans())
        for process in self.table:
            if verdict := loaded.judge(process, self.extension, any_copy=process.pid in service):
                fix = {"pass": "", "fail": _RESTART, "unproven": _PERMISSION}[verdict.status]
                findings.append(Finding(verdict.status, f"{process} {verdict.text}", fix))
            elif process.mappings is None and (process.pid in service or self._is_service(process)):
                findings.append(Finding("unproven", f"we may not look at {process}", _PERMISSION))
        workers = [process for process in service.values() if self._is_engine(process)]
        for process in dict.fromkeys([*roots, *workers]):
            findings += self._lacks(process) if self.extension.libraries else [self._by_its_start(process)]
        return findings

    def idle(self, port: int | None, nodes: Sequence[str]) -> Iterator[Finding]:
        stop = "Stop it yourself: buildkit stops nothing that it did not start."
        findings = list(self._orphans())
        sockets = processes.listening(port) if port else set()
        # A script that calls buildkit may well be named like a benchmark.
        callers = list(self.table.lineage(os.getppid()))
        hidden = []
        for process in self.table:
            files = process.open_files or set()
            held = sorted(file for node in nodes for file in fnmatch.filter(files, node))
            reasons = {
                "has the extension loaded": self._maps(process),
                "belongs to a service": self._is_service(process),
                "is a benchmark driver": self._driver.match(process.command) and process not in callers,
                f"listens on port {port}": files & sockets,
                f"holds {some(held)}": held and not _MONITORS.match(process.command),
            }
            if found := [reason for reason, applies in reasons.items() if applies]:
                findings.append(Finding("fail", f"{process} {' and '.join(found)}", stop))
            elif process.open_files is None:
                hidden.append(process)
        if sockets and not self.table.holding(sockets):
            text = f"port {port} is taken by a process that we may not look at"
            findings.append(Finding("fail", text, stop))
        free = f", port {port} is free" if port else ""
        unheld = ", nothing seen holds the device" if nodes else ""
        yield from findings or [Finding("pass", f"no service, no benchmark driver{free}{unheld}")]
        if suspects := [process for process in hidden if "python" in process.command.partition(" ")[0]]:
            yield Finding("pass", f"not looked into, as another user's: {some(map(str, suspects))}")

    def _by_its_start(self, process: Process) -> Finding:
        """Judges a process of a package that has no library, and so leaves nothing to find in its memory."""
        when, changed = self.extension.last_change
        if process.started < min(when, self.extension.installed_at) - loaded.TICK_S:
            return Finding("fail", f"{process} started before {changed} changed", _RESTART)
        text = f"{process} started after the install, but which files it has imported is not seen"
        return Finding("unproven", text)

    def _lacks(self, process: Process) -> Iterator[Finding]:
        """Fails a process if neither it nor a child, to which it may leave the model, holds the libraries."""
        tree = self.table.tree(process)
        is_worker = self._is_engine(process) and "Worker" in process.command
        leaves_it_to_nodes = not is_worker and any(map(self._spans, tree))
        if leaves_it_to_nodes or any(member.mappings is None for member in tree):
            return
        held = {library for member in tree for library, _, _ in self.extension.copies(member)}
        if missing := [os.path.basename(library) for library in self.wanted if library not in held]:
            fix = "Look in the service's log for a failed import, and check which Python it runs."
            copy = f"{process.link('cwd')}/{os.path.basename(self.extension.package)}"
            if os.path.isdir(copy) and copy != self.extension.package:
                fix = f"It may import {copy}, as it runs in that folder's parent: start it elsewhere. {fix}"
            if len(self.wanted) > 1:
                fix += " If it does not use that target, name those that it does: buildkit verify TARGET."
            yield Finding("fail", f"{process} has not loaded {', '.join(missing)}", fix)

    def _orphans(self) -> Iterator[Finding]:
        for process in self.table:
            maps = self._maps(process)
            is_ours = maps or (self._is_service(process) and not any(self.extension.copies(process)))
            spawned = maps and _SPAWNED in process.command
            if is_ours and (self._is_engine(process) or spawned) and not self._has_launcher(process):
                fix = "An orphan holds the card's memory until it gets `kill -9 PID`."
                yield Finding("fail", f"{process} is an orphan: the service that started it is gone", fix)

    def _has_launcher(self, process: Process) -> bool:
        """Whether a process's parent could have started it. Any subreaper adopts an orphan, so a pid cannot tell."""
        parent = self.table.by_pid.get(process.parent)
        if parent is None:
            # Parent 0 lives outside this container.
            return process.parent == 0
        if self._raylet_above(parent.pid):
            return True
        if _TITLE.match(parent.command) or self._server.match(parent.command) or self._maps(parent):
            return True
        if parent.mappings is None:
            return "python" in parent.command
        if parent.link("exe") != process.link("exe") or parent.session != process.session:
            return False
        files = (os.path.basename(mapping.path) for mapping in parent.mappings)
        serves = processes.listening() & (parent.open_files or set())
        return bool(serves or "libtorch_python.so" in files)

    def _raylet_above(self, pid: int) -> Process | None:
        return next((each for each in self.table.lineage(pid) if _RAYLET.match(each.command)), None)

    def _maps(self, process: Process) -> bool:
        return any(ours for _, _, ours in self.extension.copies(process))

    def _is_engine(self, process: Process) -> bool:
        title = _TITLE.match(process.command)
        return bool((title and title[2] in ("EngineCore", "Worker")) or _RAY_WORKER.match(process.command))

    def _spans(self, process: Process) -> list[Span]:
        return gates.spans_of(process, is_server=bool(self._server.match(process.command)))

    def _is_service(self, process: Process) -> bool:
        title = _TITLE.match(process.command)
        return bool(self._server.match(process.command) or (title and title[1] in self._prefixes))

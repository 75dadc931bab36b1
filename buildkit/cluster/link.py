"""The process that talks to Ray. It starts when it is first needed, and ends with the command."""

import importlib.machinery
import importlib.util
import json
import os
import re
import sys
import tarfile
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from buildkit.accelerate.remote import SOCKET
from buildkit.base.errors import UsageError
from buildkit.base.events import Events
from buildkit.cluster.messages import Answer, Question, Tally
from buildkit.model.project import Project
from buildkit.workers.supervisor import Facts, Supervisor, script_command

ALONE = "BUILDKIT_CLUSTER_RAY=off leaves the other nodes out."
_SCRIPT = Path(__file__).parent / "ray" / "link.py"
# On top of what the nodes are given: for Ray to start, and for a cluster whose head has hung.
_SLACK_S = 60
_TALLY_S = 1
# What a node needs to run buildkit's node program, as it may have no buildkit.
_PACKAGES = ("buildkit", "msgspec", "xxhash", "pathspec", *(["tomli"] if sys.version_info < (3, 11) else []))


class Unreachable(UsageError):
    """The cluster as a whole does not answer."""


class Link:
    def __init__(self, project: Project, events: Events) -> None:
        self._project, self._events, self._address = project, events, project.config.cluster.ray
        self._supervisor: Supervisor | None = None
        self._socket: Path | None = None
        self._failure: Unreachable | None = None

    def start(self, *, for_compiles: bool = False, will_ask: bool = True) -> None:
        """Starts the process, and does not wait for it. `for_compiles` needs the work dir's lock."""
        if self._failure or (self._supervisor and self._supervisor.is_running):
            return
        project = self._project
        self._socket = project.work.path.parent / SOCKET if for_compiles else None
        start = {"address": self._address, "socket": self._socket and str(self._socket), "will_ask": will_ask}

        def greeting(folder: Path, rank: int) -> Facts:
            return {**start, "bundle": _write_bundle(folder / "bundle.tar")}

        command = script_command(project.python.executable, _SCRIPT)
        self._supervisor = Supervisor(command, project.service_env, greeting, cwd=Path("/"))
        self._supervisor.start()

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()
        if self._socket:
            self._socket.unlink(missing_ok=True)
        self._supervisor = self._socket = self._failure = None

    def ask(
        self,
        question: Question,
        *,
        seconds: float,
        nodes: Collection[str] | None = None,
        files: Mapping[str, Path] = {},
    ) -> dict[str, Answer]:
        """The answers by the node's name, by default of all that are alive. A node's trouble is in its answer."""
        self.start()
        request = {
            "question": json.dumps(msgspec.to_builtins(question)),
            "names": None if nodes is None else list(nodes),
            "files": {name: str(path) for name, path in files.items()},
            "seconds": seconds,
        }
        said = self._exchange(request, seconds + _SLACK_S)
        for name in said["gone"]:
            self._events.warn(f"node {name} has left the cluster, so it is left out until it is back")
        answers = msgspec.convert(said["answers"], dict[str, Answer], str_keys=True)
        for name, answer in answers.items():
            for warning in answer.warnings:
                self._events.warn(f"node {name}: {warning}")
        return answers

    def tally(self) -> Tally | None:
        """What was compiled where. None if Ray is not there yet, which is not worth a wait."""
        said = self._exchange({"tally": True}, _TALLY_S, may_be_late=True)
        return msgspec.convert(said.get("tally"), Tally | None) if "done" in said else None

    def _exchange(self, request: Facts, seconds: float, *, may_be_late: bool = False) -> Facts:
        """Asks the process. After one failure it is not started again, and every question fails alike."""
        assert self._supervisor
        if not self._failure:
            (said,) = self._supervisor.ask(request, seconds, may_be_late=may_be_late)
            if "error" in said:
                self._failure = self._unreachable(said["error"], said["kind"] == "ModuleNotFoundError")
            elif death := said.get("death"):
                last_words = self._supervisor.output.strip()[-1000:] or "the link to it has ended"
                is_hang = death["status"] == "hang"
                self._failure = self._unreachable("it does not answer" if is_hang else last_words)
            else:
                return said
        raise self._failure

    def _unreachable(self, reason: str, lacks_ray: bool = False) -> Unreachable:
        python, fix = self._project.python.executable, "Start it, or correct ray under [cluster]."
        versions = re.findall(r"Ray: (\S+) Python: (\S+)", reason)
        if len(versions) == 2:
            (ray, theirs), (our_ray, ours) = versions
            reason = f"it runs Ray {ray} on Python {theirs}, and {python} has Ray {our_ray} on Python {ours}"
            fix = f"Run `{python} -m pip install ray=={ray}`, or restart the cluster from that environment."
            fix = fix if ray != our_ray else "Restart the cluster from that environment."
        elif lacks_ray:
            fix = f"Install the cluster's Ray for {python}."
        message = f"the Ray cluster at {self._address} cannot be reached: {reason}"
        return Unreachable("cluster", message, f"{fix} {ALONE}")


def _write_bundle(path: Path) -> dict[str, str]:
    """Packs the node's program as a tar file, which keeps the times that make the bytecode in it valid."""
    with tarfile.open(path, "w", dereference=True) as archive:
        for name in _PACKAGES:
            spec = importlib.util.find_spec(name)
            assert spec and spec.origin
            folder = Path(spec.origin).parent
            archive.add(folder, name)
            # Where mypyc has compiled a package, its code lies beside the folder.
            for compiled in folder.parent.glob("*__mypyc.*") if name == "tomli" else ():
                archive.add(compiled, compiled.name)
    # Two of the packages are compiled, so only a Python of this ABI can run it.
    abi = importlib.machinery.EXTENSION_SUFFIXES[0]
    return {"path": str(path), "abi": abi, "python": os.path.realpath(sys.executable)}

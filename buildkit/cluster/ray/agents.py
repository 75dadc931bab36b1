"""On each node, an actor that runs buildkit's node program from a copy that it is sent."""

from __future__ import annotations

import contextlib
import fcntl
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

PREFIX = "buildkit-node-"
ABI = "import importlib.machinery as m; print(m.EXTENSION_SUFFIXES[0])"
START = "import sys; sys.path.append(sys.argv[1]); from buildkit.cluster.node.main import main; main(*sys.argv[1:])"
# Removes a folder once all who hold the other end of its input are gone. Ray kills an actor without notice, and
# its children with it, so this is nobody's child.
JANITOR = 'exec 3<&0; (read -r _ <&3; rm -rf "$0") >/dev/null 2>&1 &'


class Agent:
    """The actor on one node. Ray sends this class itself, so it may use nothing but the standard library."""

    def __init__(self, bundle: bytes, abi: str, python: str) -> None:
        """Starts the node's program. `python` is buildkit's own, which a node of the same image has too."""
        self._program: subprocess.Popen[str] | None = None
        self._abi = abi
        sweep()
        self._folder = os.path.join(tempfile.gettempdir(), PREFIX + os.urandom(8).hex())
        watched, self._lifeline = os.pipe()
        subprocess.run(["sh", "-c", JANITOR, self._folder], stdin=watched, start_new_session=True, check=True)
        os.mkdir(self._folder, 0o700)
        fcntl.flock(os.open(self._folder, os.O_RDONLY), fcntl.LOCK_EX)
        interpreter = next(filter(self._fits, (sys.executable, python)), None)
        if not interpreter:
            return
        with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(self._folder)
        self._errors = os.path.join(self._folder, "errors")
        # Ray hides the cards from an actor that has reserved none.
        env = {name: value for name, value in os.environ.items() if value or "VISIBLE_DEVICES" not in name}
        with open(self._errors, "w") as errors:
            self._program = subprocess.Popen(
                [interpreter, "-I", "-S", "-c", START, self._folder, sys.executable],
                cwd="/",
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                pass_fds=[self._lifeline],
                start_new_session=True,
            )

    def _fits(self, python: str) -> bool:
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output([python, "-I", "-S", "-c", ABI], text=True).strip() == self._abi
        return False

    def ask(self, question: str, names: list[str], *contents: bytes) -> Any:
        program = self._program
        if not (program and program.stdin and program.stdout):
            hint = "Install buildkit with the same version of Python as the service's."
            return problem(f"no Python there can run buildkit, whose modules end in {self._abi}", hint)
        for number, name in enumerate(names):
            Path(self._folder, name).write_bytes(contents[number])
        with contextlib.suppress(OSError):
            print(question, file=program.stdin, flush=True)
        answer = program.stdout.readline()
        for name in names:
            os.unlink(os.path.join(self._folder, name))
        if answer:
            return json.loads(answer)
        said = Path(self._errors).read_text()[-2000:]
        return problem(f"buildkit ended there with {program.wait()}. {said}".strip(), is_lost=True)


def sweep() -> None:
    """Removes the folders that a crash of the node has left. A new one is not locked at once."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_mtime < time.time() - 60:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def problem(message: str, hint: str = "", is_lost: bool = False) -> Any:
    return {"problem": {"kind": "lost" if is_lost else "node", "message": message, "hint": hint}}


class Agents:
    def __init__(self, ray: Any, nodes: Any, bundle: dict[str, str]) -> None:
        self._ray, self._nodes, self._bundle = ray, nodes, bundle
        self._actors: dict[str, Any] = {}

    def start(self, nodes: dict[str, Any]) -> None:
        """Starts the missing actors, without waiting. They reserve nothing, so they fit on a full node."""
        if new := nodes.keys() - self._actors.keys():
            actor, archive = self._ray.remote(Agent), self._ray.put(Path(self._bundle["path"]).read_bytes())
            for name in new:
                placed = actor.options(num_cpus=0, scheduling_strategy=self._nodes.on(nodes[name]))
                self._actors[name] = placed.remote(archive, self._bundle["abi"], self._bundle["python"])

    def ask(self, question: str, names: list[str] | None, files: dict[str, str], seconds: float) -> Any:
        """Asks these nodes, or all that are alive. Each is sent the `files`: paths, by their new names."""
        if names is None:
            alive = self._nodes.alive()
            self.start(alive)
            answers = self.ask(question, list(alive), files, seconds)
            # Ray takes a while to miss a node, and has by the time its actor fails.
            return {name: answers[name] for name in self._nodes.alive() if name in answers}
        self.start({name: node for name, node in self._nodes.alive().items() if name in names})
        contents = [self._ray.put(Path(path).read_bytes()) for path in files.values()]
        coming = {name: self._actors[name].ask.remote(question, list(files), *contents) for name in names}
        deadline, errors, answers = time.monotonic() + seconds, self._ray.exceptions, {}
        for name, answer in coming.items():
            try:
                answers[name] = self._ray.get(answer, timeout=max(deadline - time.monotonic(), 0.1))
            except errors.GetTimeoutError:
                self._ray.kill(self._actors[name])
                answers[name] = problem(f"it gave no answer in {seconds:g} s", is_lost=True)
            except errors.RayTaskError as error:
                answers[name] = problem(str(error.cause))
            except errors.RayError as error:
                answers[name] = problem(f"it dropped out ({type(error).__name__})", is_lost=True)
        return answers

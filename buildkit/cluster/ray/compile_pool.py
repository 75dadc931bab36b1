"""Offers the other nodes' cores to this machine's compiles. `accelerate/remote.py` is the socket's other end."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import queue
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

SURVEY_SECONDS = 120
# A group of kernels has about 400 kB of IR, and takes about a second.
LEAST_SECONDS, BYTES_PER_SECOND = 20, 10_000
BOOT = Path("/proc/sys/kernel/random/boot_id")
# Each file's inode, size and ctime.
Stamps = list[list[int]]

# Ray sends the next three functions themselves, so they may use nothing but the standard library.


def stamps(paths: list[str]) -> Stamps:
    return [[each.st_ino, each.st_size, each.st_ctime_ns] for each in map(os.stat, paths)]


def survey(tools: list[str], env: dict[str, str]) -> tuple[str, Stamps, str]:
    """A digest of the toolchain's files, and of which ones its programs load; their stamps; and the machine."""
    before, digest = stamps(tools), hashlib.sha256()
    for path in tools:
        with open(path, "rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    programs = [os.path.realpath(path) for path in tools if os.access(path, os.X_OK)]
    listing = subprocess.run(["ldd", *programs], env=env, capture_output=True).stdout
    names = set(map(os.path.basename, tools))
    loaded = {os.fsdecode(path) for path in re.findall(rb"=> (/.*) \(0x", listing)}
    digest.update(ascii(sorted(path for path in loaded if os.path.basename(path) in names)).encode())
    return digest.hexdigest(), before, BOOT.read_text()


def generate(
    toolchain: dict[str, Any], expected: Stamps, stem: str, commands: list[list[str]], given: dict[str, bytes]
) -> tuple[str, dict[str, bytes], float]:
    """Compiles a part into messages, objects and seconds. Files go by what their names add to `stem`."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="buildkit-part-") as folder:
        here = os.path.join(folder, os.path.basename(stem))
        for suffix, content in given.items():
            Path(here + suffix).write_bytes(content)
        for command in commands:
            words = ["nice", *(word.replace(stem, here) for word in command)]
            env = {**toolchain["env"], "TMPDIR": folder, "CCACHE_DISABLE": "1"}
            done = subprocess.run(words, cwd=folder, env=env, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"{os.path.basename(command[0])} exited with {done.returncode}")
        if stamps(toolchain["tools"]) != expected:
            raise RuntimeError("its toolchain has changed")
        made = {path[len(here) :]: Path(path).read_bytes() for path in glob.glob(f"{glob.escape(here)}.o*")}
    objects = {suffix: content for suffix, content in made.items() if re.fullmatch(r"\.o\d*", suffix)}
    if ".o" not in objects:
        raise RuntimeError("it made no object")
    return os.fsdecode(done.stderr).replace(here, stem), objects, time.monotonic() - start


class Pool:
    def __init__(self, path: str) -> None:
        """Listens at once, so that a compile which starts before Ray is there can still wait for a core."""
        self._guard, self._is_open = threading.Lock(), threading.Event()
        self._cores = 0
        # For each toolchain, a token for each free core that has it.
        self._free: dict[str, queue.Queue[tuple[str, Stamps]]] = {}
        self._asked = 0
        self._done: dict[str, Counter[str]] = {}
        self._notes: dict[str, str] = {}
        self._failed: set[str] = set()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        server, folder = socket.socket(socket.AF_UNIX), os.open(os.path.dirname(path), os.O_PATH)
        server.bind(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
        server.listen(1024)
        threading.Thread(target=self._accept, args=[server], daemon=True).start()

    def open(self, ray: Any, nodes: Any) -> None:
        self._ray, self._nodes, self._own = ray, nodes, ray.get_runtime_context().get_node_id()
        alive = nodes.alive()
        self._others = {name: node for name, node in alive.items() if node["Resources"].get("CPU", 0) >= 1}
        self._survey, self._generate = (ray.remote(max_retries=0)(each) for each in (survey, generate))
        self._cores = sum(map(self._tokens, self._others))
        self._is_open.set()

    def tally(self) -> dict[str, Any]:
        with self._guard:
            return {"parts": self._asked, "nodes": self._done, "notes": self._notes}

    def _tokens(self, name: str) -> int:
        """How many parts a node takes at once: more than its cores, so that the next part is there when one ends."""
        cores = int(self._others[name]["Resources"]["CPU"])
        return cores + 1 + cores // 8

    def _accept(self, server: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=[server.accept()[0]], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """Serves one part of a compile. Hanging up tells the compile to do it itself."""
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile("rb") as lines:

            def say(value: object) -> None:
                connection.sendall(json.dumps(value).encode() + b"\n")

            # A part that is done at once may have hung up already, and still counts.
            with contextlib.suppress(OSError):
                say(self._cores if self._is_open.is_set() else 8)
            request = lines.readline().decode()
            tools, env = json.loads(request)
            toolchain = {"tools": tools, "env": env}
            free = self._free_for(request, toolchain)
            if not json.loads(lines.readline()):  # The compile has no part yet.
                return
            with self._guard:
                self._asked += 1
            while not has_hung_up(connection):
                with contextlib.suppress(queue.Empty):
                    name, expected = token = free.get(timeout=0.1)
                    if name in self._failed:
                        continue
                    try:
                        say(True)
                        stderr = self._run(name, toolchain, expected, *json.loads(lines.readline()))
                    finally:
                        free.put(token)
                    say(stderr)
                    return

    def _free_for(self, request: str, toolchain: dict[str, Any]) -> queue.Queue[tuple[str, Stamps]]:
        with self._guard:
            if request not in self._free:
                free = self._free[request] = queue.Queue()
                threading.Thread(target=self._enlist, args=[toolchain, free], daemon=True).start()
            return self._free[request]

    def _enlist(self, toolchain: dict[str, Any], free: queue.Queue[tuple[str, Stamps]]) -> None:
        self._is_open.wait()
        coming = {}
        for name, node in self._others.items():
            task = self._survey.options(num_cpus=0, scheduling_strategy=self._nodes.on(node))
            coming[task.remote(**toolchain)] = name
        ours, _, boot = survey(**toolchain)
        while coming and (ready := self._ray.wait(list(coming), timeout=SURVEY_SECONDS)[0]):
            name = coming.pop(ready[0])
            try:
                digest, expected, machine = self._ray.get(ready[0])
            except Exception as error:
                self._note(name, reason(error))
                continue
            is_here = self._others[name]["NodeID"] == self._own and machine == boot
            if digest != ours:
                self._note(name, "its toolchain is another")
            elif not is_here:  # This machine's cores are the busy ones.
                for _ in range(self._tokens(name)):
                    free.put((name, expected))

    def _run(
        self, name: str, toolchain: dict[str, Any], expected: Stamps, stem: str, commands: list[list[str]]
    ) -> str | None:
        """Compiles a part on a node, and returns the messages. After one failure, a node gets no more."""
        given = {path[len(stem) :]: Path(path).read_bytes() for path in glob.glob(f"{glob.escape(stem)}.*")}
        sent = sum(map(len, given.values()))
        task = self._generate.options(num_cpus=1, scheduling_strategy=self._nodes.on(self._others[name]))
        coming = task.remote(toolchain, expected, stem, commands, given)
        try:
            stderr, objects, seconds = self._ray.get(coming, timeout=LEAST_SECONDS + sent / BYTES_PER_SECOND)
        except Exception as error:
            self._failed.add(name)
            self._note(name, reason(error))
            self._ray.cancel(coming)
            return None
        for suffix, content in objects.items():
            Path(stem + suffix).write_bytes(content)
        share = {"parts": 1, "seconds": seconds, "sent": sent, "received": sum(map(len, objects.values()))}
        with self._guard:
            self._done.setdefault(name, Counter()).update(share)
        return str(stderr)

    def _note(self, name: str, why: str) -> None:
        with self._guard:
            self._notes.setdefault(name, why)


def has_hung_up(connection: socket.socket) -> bool:
    with contextlib.suppress(BlockingIOError):
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return False


def reason(error: Exception) -> str:
    cause = getattr(error, "cause", None)
    if isinstance(cause, FileNotFoundError):
        return f"it has no {cause.filename}"
    if isinstance(error, TimeoutError):
        return "it took too long"
    return str(cause) if cause else f"it dropped out ({type(error).__name__})"

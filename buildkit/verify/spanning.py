"""Signs that a service reaches beyond this machine, where this machine's processes prove nothing."""

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from buildkit.base import stats
from buildkit.install.processes import Process
from buildkit.model.gate import Finding
from buildkit.model.project import Project

# Importing Ray opens no such log. Joining a cluster does.
_RAY_LOG = re.compile(r"/(session_[\w-]+)/logs/python-core-")
_CONFIG_LINE = re.compile(r"""^([\w-]+)\s*:\s*["']?([\w.]+)""", re.MULTILINE)
_SHORT = {
    "n": "nnodes",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpb": "data-parallel-backend",
}
_LARGEST_CONFIG = 1 << 16


class Span(NamedTuple):
    process: Process
    # It continues a sentence that starts with the process.
    sign: str
    # How many must be seen to run the service. Ray's own list of nodes is complete.
    machines: int = 1
    ray_session: str = ""

    def unseen(self) -> Finding:
        fix = 'Set ray = "auto", or the cluster\'s address, under [cluster] in buildkit.toml.'
        if self.machines > 1:
            fix = f"Have every node of the service join a Ray cluster. {fix}"
        return Finding("unproven", f"{self.process} {self.sign}, and other nodes were not looked at", fix)


def of(process: Process, *, is_server: bool) -> list[Span]:
    """Only a server's options are known to be vLLM's."""
    found, options = [], _options(process, is_server=is_server)
    numbers = {name: int(value) for name, value in options.items() if value.isdecimal()}
    if (session := ray_session(process)) or process.command.startswith("ray::"):
        found.append(Span(process, "is part of a Ray cluster", ray_session=session))
    elif "ray" in (options.get("distributed-executor-backend"), options.get("data-parallel-backend")):
        found.append(Span(process, "runs its workers through Ray"))
    if (count := numbers.get("nnodes", 1)) > 1:
        found.append(Span(process, f"is one of {count} nodes", count))
    elif numbers.get("data-parallel-size-local", 1 << 30) < numbers.get("data-parallel-size", 1):
        found.append(Span(process, "has only some of the data-parallel ranks", 2))
    elif is_server and options.get("headless", "false").lower() != "false":
        found.append(Span(process, "is headless", 2))
    elif (count := _machines_by_ranks(process)) > 1:
        found.append(Span(process, f"is a rank on one of {count} nodes", count))
    return found


def ray_session(process: Process) -> str:
    return next((found[1] for path in process.open_files or () if (found := _RAY_LOG.search(path))), "")


def place(project: Project) -> str:
    return f"{stats.boot()} {os.readlink('/proc/self/ns/pid')} {project.installed}"


def _options(process: Process, *, is_server: bool) -> dict[str, str]:
    """By their long names. vLLM takes `_` for `-`, and reads more options from a YAML file."""
    words = [part for word in process.command.split() for part in word.split("=", 1)]
    given = {
        name.lstrip("-"): value
        for name, value in itertools.pairwise([*words, ""])
        if name.startswith("-" if is_server else "--")
    }
    if is_server and "config" in given:
        with contextlib.suppress(OSError):
            path = Path(process.link("cwd") or "/", given["config"])
            if path.is_file() and path.stat().st_size < _LARGEST_CONFIG:
                given = dict(_CONFIG_LINE.findall(path.read_text("utf-8-sig", "replace"))) | given
    return {_SHORT.get(name, name.replace("_", "-")): value for name, value in given.items()}


def _machines_by_ranks(process: Process) -> int:
    """As torchrun tells its workers."""
    with contextlib.suppress(OSError, KeyError, ZeroDivisionError):
        text = Path(f"/proc/{process.pid}/environ").read_bytes()
        sizes = dict(re.findall(rb"(?:^|\0)((?:LOCAL_)?WORLD_SIZE)=(\d+)", text))
        return -(-int(sizes[b"WORLD_SIZE"]) // int(sizes[b"LOCAL_WORLD_SIZE"]))
    return 1

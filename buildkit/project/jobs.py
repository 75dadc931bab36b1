"""How many compilers this machine, or this container, can run at once."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from buildkit.base import units
from buildkit.base.events import Events
from buildkit.model.project import Project

# Until a build has shown otherwise: vLLM's largest file takes 2.7 GB.
ASSUMED_PEAK = 3_000_000_000
_SMALLEST_PEAK = 500_000_000


class Capacity(NamedTuple):
    cores: int
    memory: int


def capacity(root: Path = Path("/")) -> Capacity:
    """The cores and memory to be had. `free` and `nproc` show the host's, so the cgroup's are read too."""
    memory = _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    cores = len(os.sched_getaffinity(0))
    for group in _groups(root):
        for limit, usage, cache in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            with contextlib.suppress(OSError, ValueError):
                used = int((group / usage).read_text()) - _table(group / "memory.stat").get(cache, 0)
                memory = min(memory, int((group / limit).read_text()) - used)
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return Capacity(cores, max(memory, 0))


def choose(project: Project, machine: Capacity, known_peak: int, events: Events) -> int:
    peak = max(int(known_peak * 1.15), _SMALLEST_PEAK) if known_peak else ASSUMED_PEAK
    fitting = max(machine.memory // peak, 1)
    reason = f"{units.size(machine.memory)} of memory is available, and a compile may take {units.size(peak)}"
    if given := project.config.jobs:
        if given > fitting:
            events.warn(f"{given} jobs may run out of memory: {reason}")
        return given
    ceiling = project.build_env.get("MAX_JOBS", "")
    wanted = max(int(ceiling), 1) if ceiling.isdecimal() else machine.cores
    if fitting < wanted:
        events.say("jobs", f"{fitting}, not {wanted}: {reason}")
    return min(wanted, fitting)


def _groups(root: Path) -> Iterator[Path]:
    """This process's cgroups and their parents, any of which may hold the limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (Path(path), *Path(path).parents):
                yield root / "sys/fs/cgroup" / controllers / group.relative_to("/")


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}

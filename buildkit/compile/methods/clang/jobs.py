"""The jobs that clang's driver lists for a HIP source, under the old offload driver and the new."""

import os
import re
from typing import NamedTuple

from buildkit.compile.methods.api import Declined, Task
from buildkit.compile.toolchain import Job, value

TOOLS = re.compile(r"lld|offload-(bundler|packager|binary)|linker-wrapper")
FAT_BINARY, OFFLOAD_OBJECT = "-fcuda-include-gpubinary", "-fembed-offload-object="
UNKNOWN = "the compiler runs jobs that buildkit does not know"


class HipJobs(NamedTuple):
    devices: list[Job]
    packing: list[Job]  # From the device passes' outputs to the file that the host embeds.
    host: Job
    finishing: list[Job]  # Clang 21's new driver generates the device code only now.

    @property
    def embedded(self) -> str:
        if FAT_BINARY in self.host:
            return value(self.host, FAT_BINARY)
        (option,) = (word for word in self.host if word.startswith(OFFLOAD_OBJECT))
        return option.removeprefix(OFFLOAD_OBJECT)

    @property
    def section(self) -> str:
        return ".hip_fatbin" if FAT_BINARY in self.host else ".llvm.offloading"

    def embedding(self, path: str) -> list[str]:
        return [FAT_BINARY, path] if FAT_BINARY in self.host else [OFFLOAD_OBJECT + path]


def plan(task: Task) -> HipJobs:
    jobs, (*devices, host) = task.toolchain.jobs, task.toolchain.passes
    at = jobs.index(host)
    found = HipJobs(devices, [job for job in jobs[:at] if job not in devices], host, jobs[at + 1 :])
    if not (
        devices
        and all(is_replayable(job) and "-fcuda-is-device" in job for job in devices)
        and is_replayable(host)
        and "-emit-obj" in host
        and any(word == FAT_BINARY or word.startswith(OFFLOAD_OBJECT) for word in host)
        and all(TOOLS.search(os.path.basename(job[0])) for job in found.packing + found.finishing)
    ):
        raise Declined(UNKNOWN)
    return found


def is_replayable(job: Job) -> bool:
    return job[-3] == "-x" and "-o" in job and ("-emit-obj" in job) != ("-emit-llvm-bc" in job)


def with_files(job: Job, replacements: dict[str, list[str]]) -> Job:
    """Each word that names a key is repeated for every file that stands for it."""
    for old, paths in replacements.items():
        job = [word.replace(old, path) for word in job for path in (paths if old in word else [old])]
    return job

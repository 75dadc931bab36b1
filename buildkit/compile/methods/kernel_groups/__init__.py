"""Compiles each device pass of a HIP source as groups of kernels: on all cores, and only those that changed."""

import contextlib
import functools
import marshal
import os
import sys

from buildkit.base import digests, files
from buildkit.compile import cluster
from buildkit.compile.methods import clang, object_files
from buildkit.compile.methods.api import Declined, Made, Task
from buildkit.compile.methods.clang import backend
from buildkit.compile.methods.clang.backend import Generated
from buildkit.compile.methods.clang.frontend import Pass
from buildkit.compile.methods.kernel_groups import groups, ir, lto, metadata
from buildkit.compile.methods.kernel_groups.allocator import SECTION, AllocatorState
from buildkit.compile.methods.kernel_groups.callers import Callers

OPTIMISED = {"-O1", "-O2", "-O3", "-Os", "-Oz"}
INLINE_ALL = {"-amdgpu-early-inline-all=true", "-amdgpu-function-calls=false"}
# Each group that is on another node takes a thread and two open files.
MOST_ELSEWHERE = 256


class _NeedsSource(Exception):
    """A back end has something to say, which only a compile from the source can locate and judge."""


def takes(task: Task) -> bool:
    return task.settings.accelerate == "kernels" and can_split(task)


def can_split(task: Task) -> bool:
    if task.toolchain.language != "hip":
        return False
    for job in task.toolchain.passes[:-1]:
        if "-emit-obj" not in job:
            lto.tools(task)
        # Only the optimiser makes each group's copy of a device function private to it.
        if "-amdgpu-internalize-symbols" not in job or not OPTIMISED.intersection(job):
            raise Declined("the device code is not optimised")
    return True


def compile(task: Task) -> Made:
    return clang.compile_hip([Pass(task, job) for job in task.toolchain.passes], device_code)


def device_code(step: Pass) -> list[str]:
    """Returns the objects of a device pass's groups, or else the pass's own output."""
    try:
        return _compile_in_groups(step)
    except _NeedsSource:
        step.emit(step.output, *step.action)
        source = os.path.basename(step.task.command.source)
        step.notes.append(f"not split into kernels: the back end has a message about {source}")
        return [step.output]


def _compile_in_groups(step: Pass) -> list[str]:
    task = step.task
    module = _module_of(step)
    # Each group starts with its own copy of the functions and constants that it needs. Most are
    # optimised away. One that is left must exist once, so all that reach it are compiled again, together.
    split = functools.partial(groups.split, module, group_bytes=1 if task.is_sample else groups.GROUP_BYTES)
    left: set[bytes] = set()
    parts, tried, made = split(left), None, []
    while parts != tried:
        made, tried = _generate(step, module, parts), parts
        if found := {name for each in made for name in groups.left_in(module, each.code)} - left:
            left |= found
            parts = split(left)
    if any(b"ignoring invalid debug info" in each.stderr for each in made):
        raise Declined("this compiler refuses the debug info of a group of kernels")
    objects = metadata.with_one_note([each.code for each in made])
    paths = [task.new_temporary(".o") for _ in objects]
    for path, code in zip(paths, objects, strict=True):
        files.write(path, object_files.exclude(code, SECTION.decode()))
    return paths


def _module_of(step: Pass) -> ir.Module:
    cache, modules = step.task.cache, list[ir.Module]()
    key = digests.of_values(
        "readings", sys.version, step.task.command.cwd, step.task.command.source, step.options
    )
    known = marshal.loads(entry) if (entry := cache.get("passes", key)) else {}
    step.emit(
        "-",
        "-emit-llvm",
        "-disable-llvm-passes",
        read=lambda blocks: modules.append(ir.Module(blocks, known)),
    )
    module = modules[-1]  # A draft may have needed a second run.
    if module.readings and not step.task.is_sample:
        cache.put("passes", key, marshal.dumps(module.readings))
    return module


def _generate(step: Pass, module: ir.Module, parts: list[list[bytes]]) -> list[Generated]:
    task, options = step.task, [*step.options, *step.action]
    callers = Callers(
        module, (root for roots in parts for root in roots), counted=not set(options) >= INLINE_ALL
    )
    allocator = AllocatorState(module)
    parts = [roots + callers.stand_ins(roots) + allocator.stand_ins(roots) for roots in parts]
    # The largest last, to be taken first.
    waiting = sorted(range(len(parts)), key=lambda i: sum(len(module.entities[n].text) for n in parts[i]))
    made: dict[int, Generated] = {}
    doubtful: list[int] = []

    def work() -> None:
        with contextlib.suppress(IndexError):
            while not doubtful:
                index = waiting.pop()
                identity, cut = module.identity(parts[index]), functools.partial(module.cut, parts[index])
                generated = backend.generate(task, options, identity, cut)
                if generated and "-emit-obj" not in step.action:
                    generated = lto.generate(step, module, parts[index], generated)
                if generated and step.accepts(generated.stderr):
                    made[index] = generated
                else:
                    doubtful.append(index)

    step.front_end_done.set()
    cores = task.processes.jobs + min(cluster.cores(task), MOST_ELSEWHERE)
    task.processes.together([work] * min(cores, len(parts)))
    if doubtful:
        raise _NeedsSource
    return [made[index] for index in range(len(parts))]

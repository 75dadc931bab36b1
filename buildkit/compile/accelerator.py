"""Chooses the fastest way that is known to be right for a compile; on any doubt, the plain one."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable

from buildkit.compile import clang, files, frontend, gcc, kernels, plain, proof
from buildkit.compile.task import MISREAD, Declined, Made, Task
from buildkit.compile.toolchain import without

WITH_VALUE = dict.fromkeys(["-I", "-D", "-U", "-isystem", "-iquote", "-idirafter", "-include", "-x"], 1)
WITH_VALUE |= {"-target": 1, "--sysroot": 1, "-mllvm": 1}
FEATURES = """PIC pic PIE pie exceptions cxx-exceptions rtti strict-aliasing omit-frame-pointer common plt
    semantic-interposition visibility-inlines-hidden function-sections data-sections fast-math math-errno
    finite-math-only unsafe-math-optimizations trapping-math signed-zeros unroll-loops vectorize slp-vectorize
    tree-vectorize permissive openmp openmp-simd sized-deallocation aligned-new wrapv signed-char
    unsigned-char stack-protector stack-protector-strong stack-protector-all stack-clash-protection
    cf-protection asynchronous-unwind-tables color-diagnostics diagnostics-color gpu-flush-denormals-to-zero
    cuda-flush-denormals-to-zero gpu-approx-transcendentals gpu-defer-diag hip-new-launch-api
    hip-fp32-correctly-rounded-divide-sqrt offload-uniform-block gnu-unique"""
# Flags that shape the code and nothing else: no further input, no further output, no further job.
KNOWN_FLAG = re.compile(
    r"-[IDU].+|-isystem.+|-O[0-3sgz]?|-Ofast|-std=.+|-stdlib=.+|-w|-W(?![apl],|unused-macros).*|-pedantic.*"
    r"|-g[0-3]?|-ggdb\d?|-gdwarf-\d|-gline-tables-only|-m[\w.=+-]+|-pthread|-pipe|-nogpu(inc|lib)|-nostdinc.*"
    rf"|-f(no-)?({'|'.join(FEATURES.split())})|-fno-gpu-rdc"
    r"|-f(visibility|fp-contract|openmp|cf-protection|diagnostics-color|abi-version|clang-abi-compat"
    r"|denormal-fp-math|(template|constexpr|macro)-[a-z-]+)=.+"
    r"|--(offload-arch|cuda-gpu-arch|amdgpu-target|(rocm|hip)(-device-lib)?-path|hip-version|sysroot|target"
    r"|gcc-toolchain|gcc-install-dir|gpu-max-threads-per-block)=.+|--(no-)?offload-compress",
    re.DOTALL,
)
REPORTING = re.compile(r"print|debug|dump|stats|time|remark|file|bisect")


def compile(task: Task) -> Made:
    notes: list[str] = []
    try:
        made = _accelerate(task, notes)
    except (Declined, OSError, *MISREAD) as reason:
        notes = [f"compiled plainly: {reason}"]
        task.processes.resume()
        made = None
    made = made or plain.compile(task)
    made.notes.extend(notes)
    return made


def _accelerate(task: Task, notes: list[str]) -> Made | None:
    method = _method(task)
    if not method:
        return None
    is_hip = method is clang.compile_hip
    exact = dataclasses.replace(task, settings=dataclasses.replace(task.settings, accelerate="exact"))
    chosen = exact
    if is_hip and task.settings.accelerate == "kernels":
        try:
            kernels.check_jobs(task.toolchain.jobs)
            proof.require(task, method, is_hip)
            chosen = task
        except Declined as reason:
            notes.append(f"not split into kernels: {reason}")
            task.processes.resume()
    if chosen is exact:
        proof.require(exact, method, is_hip)
    made = method(chosen)
    task.cache.tidy()
    return made


def _method(task: Task) -> Callable[[Task], Made] | None:
    """None if there is nothing to gain, which needs no note."""
    command, toolchain = task.command, task.toolchain
    if toolchain.family == "nvcc":
        raise Declined("nvcc is not accelerated")
    if not toolchain.jobs:
        return None
    first = toolchain.jobs[0]
    method: Callable[[Task], Made]
    if toolchain.family == "gcc":
        is_source = os.path.basename(first[0]) == "cc1plus" and "c++-header" not in command.flags
        if not (is_source and gcc.worthwhile_layer(task)):
            return None
        method = gcc.compile
    elif first[-2] == "hip":
        method = clang.compile_hip
    elif first[-2] == "c++" and frontend.worthwhile_layers(task, first):
        method = clang.compile_cxx
    elif any("-fcuda-is-device" in job for job in toolchain.jobs):
        raise Declined("of the device languages, only HIP is accelerated")
    else:
        return None
    _check_command(task)
    return method


def _check_command(task: Task) -> None:
    command = task.command
    if command.via:
        raise Declined(f"the project has its own launcher, {command.via[0]}")
    unknown = [word for word in without(command.flags, WITH_VALUE) if not KNOWN_FLAG.fullmatch(word)]
    for option, value in itertools.pairwise(command.flags):
        if option == "-mllvm" and REPORTING.search(value):
            unknown.append(value)
    if unknown:
        raise Declined(f"the accelerator does not know the flag {unknown[0]}")
    if not task.toolchain.extra or not files.is_inside(command.cwd, command.work_dir):
        raise Declined("the work dir cannot be kept out of the code")
    # These paths are written into #include lines and prefix maps.
    if re.search(r'["\\\n=]', os.getcwd() + command.source + task.cache.folder + task.processes.temporary):
        raise Declined("a path holds a quote, a backslash or an equals sign")

"""Replays the jobs of clang's driver, with the passes of a HIP source side by side."""

import functools
import os

from buildkit.compile import backend, diagnostics, elf, files, inputs, kernels
from buildkit.compile.frontend import Pass, value
from buildkit.compile.task import Declined, Failed, Made, Task
from buildkit.compile.toolchain import Job

PLACEHOLDER = b"the fat binary comes later"
UNOPTIMISED = ("-emit-llvm-bc", "-disable-llvm-passes", "-emit-llvm-uselists")
FAT_BINARY = "-fcuda-include-gpubinary"


def compile_cxx(task: Task) -> Made:
    if len(task.toolchain.jobs) != 1 or not _is_pass(task, task.toolchain.jobs[0]):
        raise Declined("the compiler runs jobs that buildkit does not know")
    step = Pass(task, task.toolchain.jobs[0])
    step.emit(task.command.output, step.action)
    return _made(task, [step], False, [])


def compile_hip(task: Task) -> Made:
    jobs = task.toolchain.jobs
    devices = list(zip(jobs[:-2:2], jobs[1:-2:2], strict=False))
    if not (
        devices
        and len(jobs) == 2 * len(devices) + 2
        and all(_is_device_pair(task, *pair) for pair in devices)
        and "offload-bundler" in os.path.basename(jobs[-2][0])
        and _is_pass(task, jobs[-1])
        and {FAT_BINARY, "-emit-obj"} <= set(jobs[-1])
    ):
        raise Declined("the compiler runs jobs that buildkit does not know")
    bundler, host = jobs[-2:]
    host_object = task.temporary("host.o")
    notes: list[str] = []
    split: list[Pass] = []
    steps = task.processes.together(
        [
            *(functools.partial(_device, task, job, linker, split, notes) for job, linker in devices),
            functools.partial(_host, task, host, host_object),
        ]
    )
    steps[-2].stderr += diagnostics.check(task, task.processes.run(bundler))

    image = files.read(host_object)
    section = elf.section(image, b".hip_fatbin")
    ending = section.content.removeprefix(PLACEHOLDER)
    if ending not in (b"", b"\0"):
        raise Declined("the compiler does not embed the fat binary as it is")
    files.write(
        task.command.output, elf.replace(image, section, files.read(value(host, FAT_BINARY)) + ending)
    )
    return _made(task, steps, bool(split), notes)


def _is_pass(task: Task, job: Job) -> bool:
    return (
        job[1:2] == ["-cc1"]
        and job[-3:] in (["-x", "hip", task.command.source], ["-x", "c++", task.command.source])
        and {"-o", "-dependency-file"} <= set(job)
        and ("-emit-obj" in job) != ("-emit-llvm-bc" in job)
    )


def _is_device_pair(task: Task, job: Job, linker: Job) -> bool:
    is_linker = "lld" in os.path.basename(linker[0])
    return _is_pass(task, job) and "-fcuda-is-device" in job and is_linker and value(job, "-o") in linker


def _device(task: Task, job: Job, linker: Job, split: list[Pass], notes: list[str]) -> Pass:
    step, output = Pass(task, job), value(job, "-o")
    if task.settings.accelerate == "kernels":
        try:
            at = linker.index(output)
            if any(task.processes.run([*linker[:at], *kernels.compile(step), *linker[at + 1 :]])):
                raise Declined("the groups did not link cleanly")
            split.append(step)
            return step
        except Declined as reason:
            notes.append(f"{os.path.basename(task.command.source)} was not split into kernels: {reason}")
    step.emit(output, step.action)
    done = task.processes.run(linker)
    if done.code == 1 and b"undefined " in done.stderr:
        driver = os.path.basename(task.command.compiler)
        summary = f"{driver}: error: amdgcn-link command failed with exit code 1 (use -v to see invocation)\n"
        raise Failed(1, step.stderr + done.stderr + os.fsencode(summary))
    step.stderr += diagnostics.check(task, done)
    return step


def _host(task: Task, job: Job, output: str) -> Pass:
    """An edit inside a kernel seldom changes the host's IR, but only the front end can tell."""
    step, placeholder = Pass(task, job), task.temporary("placeholder")
    files.write(placeholder, PLACEHOLDER)
    if not backend.obstacle(job):
        step.emit(output, *UNOPTIMISED, FAT_BINARY, placeholder)
        bitcode = files.read(output)
        if code := backend.generate(step, files.digest(bitcode), lambda: bitcode):
            files.write(output, code)
            return step
    step.emit(output, step.action, FAT_BINARY, placeholder)
    return step


def _made(task: Task, steps: list[Pass], split: bool, notes: list[str]) -> Made:
    stderr = os.fsencode(task.toolchain.remarks) + b"".join(step.stderr for step in steps)
    listed = {task.command.source}.union(*(step.listed for step in steps))
    found = inputs.scan(task.command, listed, task.toolchain.folders)
    return Made("kernels" if split else "exact", stderr, found, sorted(set(notes)))

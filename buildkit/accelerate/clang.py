"""Runs the jobs that clang's driver lists for a HIP source, with the passes side by side."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.accelerate import clang_passes, diagnostics, remote
from buildkit.accelerate.clang_passes import OFFLOAD_OBJECT, Pass
from buildkit.base import digests, elf, files
from buildkit.shim import inputs, object_files
from buildkit.shim.receipt import MethodName
from buildkit.shim.task import Compiled, Declined, Failed, Task
from buildkit.shim.toolchain import Job, value

TOOLS = re.compile(r"lld|offload-(bundler|packager|binary)|linker-wrapper")
FAT_BINARY = "-fcuda-include-gpubinary"
UNKNOWN = "the compiler runs jobs that buildkit does not know"
NOT_AS_IT_IS = "the compiler does not embed the fat binary as it is"

PLACEHOLDER = b"the fat binary comes later"
UNOPTIMISED = ("-emit-llvm-bc", "-disable-llvm-passes", "-emit-llvm-uselists")


class HipJobs(NamedTuple):
    """The jobs that the driver lists for a HIP source, under the old offload driver and the new."""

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


def takes(task: Task) -> bool:
    if task.toolchain.language == "cuda":
        raise Declined("of the device languages, only HIP is accelerated")
    return task.toolchain.language == "hip"


def compile(task: Task) -> Compiled:
    return compile_hip([Pass(task, job) for job in task.toolchain.passes], device_code)


def compile_hip(steps: Sequence[Pass], compile_device: Callable[[Pass], list[str]]) -> Compiled:
    """Makes the object from its passes. `compile_device` returns the files that stand for a pass's output."""
    *devices, host = steps
    task = host.task
    plan = plan_jobs(task)

    def host_side() -> None:
        # Other nodes can help only once there is device IR, so a single core makes that first.
        if task.processes.jobs == 1:
            devices[0].front_end_done.wait()
        _host_code(host, plan)
        host.read_ahead()

    device_side = functools.partial(make_fat_binary, devices, plan, compile_device)
    is_split = any(task.processes.together([device_side, host_side]))
    _embed(host.output, plan)
    for job in plan.finishing:
        _run_tool(job, steps, is_split=is_split)
    return result_of(steps, "kernels" if is_split else "exact")


def make_fat_binary(
    devices: Sequence[Pass], plan: HipJobs, compile_device: Callable[[Pass], list[str]]
) -> bool:
    """Makes the file that the host embeds. Returns whether any pass was compiled in several parts."""
    task = devices[0].task
    remote.announce(task)

    def device_pass(step: Pass) -> tuple[str, list[str]]:
        try:
            return step.output, compile_device(step)
        finally:
            step.front_end_done.set()

    outputs = dict(task.processes.together([functools.partial(device_pass, step) for step in devices]))
    is_split = any(paths != [output] for output, paths in outputs.items())
    for job in plan.packing:
        _run_tool(with_files(job, outputs), devices, is_split=is_split)
        if "lld" in os.path.basename(job[0]):
            _require_no_stand_in(value(job, "-o"))
    devices[0].read_ahead()
    return is_split


def result_of(steps: Sequence[Pass], method: MethodName) -> Compiled:
    return Compiled(
        method,
        os.fsencode(steps[0].task.toolchain.remarks) + b"".join(step.stderr for step in steps),
        [path for step in steps for path in step.listed],
        [step.job for step in steps],
        [note for step in steps for note in step.notes][:1],
        inputs.joined(step.scanned for step in steps),
    )


def plan_jobs(task: Task) -> HipJobs:
    jobs, (*devices, host) = task.toolchain.jobs, task.toolchain.passes
    at = jobs.index(host)
    found = HipJobs([job for job in jobs[:at] if job not in devices], host, jobs[at + 1 :])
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
    """The job with each word that names a key repeated for every file that stands for it."""
    for old, paths in replacements.items():
        job = [word.replace(old, path) for word in job for path in (paths if old in word else [old])]
    return job


def device_code(step: Pass) -> list[str]:
    """Compiles a device pass as a whole. An edit of a header's kernel leaves the IR of most sources as it was."""
    _by_way_of_ir(step, [], functools.partial(clang_passes.identity, step))
    return [step.output]


def _host_code(step: Pass, plan: HipJobs) -> None:
    """Compiles the host's pass. An edit inside a kernel seldom changes its IR."""
    placeholder = step.task.new_temporary()
    files.write(placeholder, PLACEHOLDER)
    _by_way_of_ir(step, plan.embedding(placeholder), digests.of_file)


def _by_way_of_ir(step: Pass, options: list[str], identity: Callable[[str], str]) -> None:
    """Runs the front end, and the back end unless that has seen the same IR before."""
    if not any(map(clang_passes.NOT_IN_IR.match, step.options)):
        step.emit(step.output, *UNOPTIMISED, *options)
        step.front_end_done.set()
        bitcode = functools.partial(files.read, step.output)
        found = clang_passes.generate(step, identity(step.output), bitcode)
        if found and step.accepts(found.stderr):
            files.write(step.output, found.code)
            return
    step.emit(step.output, *step.action, *options)


def _embed(host_object: str, plan: HipJobs) -> None:
    """Puts the fat binary where the host's pass has left the placeholder."""
    image = files.read(host_object)
    if PLACEHOLDER in image:  # A source with no kernel and no device variable embeds nothing.
        ending = object_files.section(image, plan.section).removeprefix(PLACEHOLDER)
        if ending not in (b"", b"\0"):
            raise Declined(NOT_AS_IT_IS)
        fat_binary = files.read(plan.embedded) + ending
        files.write(host_object, object_files.replace(image, plan.section, fat_binary))
    elif any(section.name == plan.section for section, _ in object_files.sections(image)):
        raise Declined(NOT_AS_IT_IS)


def _require_no_stand_in(code_object: str) -> None:
    """Declines if a stand-in is left behind as an undefined symbol, which a loader may refuse."""
    symbols = elf.load(Path(code_object)).symbols()
    if any(symbol.name.startswith("stand_in.") and not symbol.section for symbol in symbols):
        raise Declined("this toolchain leaves a symbol of the functions that stand in for other groups")


def _run_tool(job: Job, before: Sequence[Pass], *, is_split: bool) -> None:
    """Runs a linker or a bundler. Its messages follow those of the passes `before` it."""
    task = before[0].task
    done = task.processes.run(job)
    if is_split and (done.code == 1 or done.stderr):  # Assembly may name what is private to another group.
        raise Declined("the linker has a message, which only a whole compile can judge")
    if done.code == 1 and "lld" in os.path.basename(job[0]) and b"undefined " in done.stderr:
        driver = os.path.basename(task.command.compiler)
        summary = f"{driver}: error: amdgcn-link command failed with exit code 1 (use -v to see invocation)\n"
        raise Failed(1, b"".join(step.stderr for step in before) + done.stderr + os.fsencode(summary))
    before[-1].stderr += diagnostics.check(task, done)

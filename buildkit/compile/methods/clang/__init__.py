"""Replays the jobs of clang's driver on a precompiled opening, with the passes of a HIP source side by side."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from buildkit.base import digests, elf, files
from buildkit.compile import cluster, diagnostics, inputs
from buildkit.compile.methods import object_files
from buildkit.compile.methods.api import Declined, Failed, Made, Task
from buildkit.compile.methods.clang import backend, jobs, lost_symbols, unaffected
from buildkit.compile.methods.clang.frontend import Pass, worthwhile_opening
from buildkit.compile.receipt import MethodName
from buildkit.compile.toolchain import Job

PLACEHOLDER = b"the fat binary comes later"
UNOPTIMISED = ("-emit-llvm-bc", "-disable-llvm-passes", "-emit-llvm-uselists")


def takes(task: Task) -> bool:
    passes = task.toolchain.passes
    if task.toolchain.language == "cuda":
        raise Declined("of the device languages, only HIP is accelerated")
    if task.toolchain.language == "c++" and passes:
        return worthwhile_opening(task, passes[0]) is not None
    return task.toolchain.language == "hip"


def compile(task: Task) -> Made:
    if task.toolchain.language == "hip":
        return compile_hip(task, "exact", _device_code)
    job, *others = task.toolchain.jobs
    if others or not jobs.is_replayable(job):
        raise Declined(jobs.UNKNOWN)
    step = Pass(task, job, worthwhile_opening(task, job))
    step.emit(step.output, *step.action)
    return _made(task, "exact", [step])


def precompile(task: Task) -> None:
    start = worthwhile_opening(task, task.toolchain.passes[-1])
    task.processes.together([Pass(task, job, start).header for job in task.toolchain.passes])


def compile_hip(task: Task, method: MethodName, compile_device: Callable[[Pass], list[str]]) -> Made:
    """`compile_device` returns the files that take the place of a device pass's output."""
    plan = jobs.plan(task)
    cluster.announce(task)
    start = worthwhile_opening(task, plan.host)
    *devices, host = steps = [Pass(task, job, start) for job in task.toolchain.passes]

    outputs: dict[str, list[str]] = {}

    def device_pass(step: Pass) -> list[str]:
        try:
            return unaffected.or_else(step, method, lambda: compile_device(step))
        finally:
            step.front_end_done.set()

    def host_pass() -> None:
        # Other nodes can help only once there is device IR, so a single core makes that first.
        if task.processes.jobs == 1:
            devices[0].front_end_done.wait()
        unaffected.or_else(host, method, lambda: _host_code(host, plan))
        inputs.read_ahead(task.command, host.listed)

    def device_code() -> None:
        made = task.processes.together([functools.partial(device_pass, step) for step in devices])
        outputs.update((step.output, paths) for step, paths in zip(devices, made, strict=True))
        for job in plan.packing:
            _run_tool(jobs.with_files(job, outputs), devices)
            if "lld" in os.path.basename(job[0]):
                _require_no_stand_in(job[job.index("-o") + 1])
        inputs.read_ahead(task.command, devices[0].listed)

    task.processes.together([device_code, host_pass])
    made = [files.read(path) for paths in outputs.values() for path in paths]
    if start and lost_symbols.on_host(files.read(host.output), made):
        steps[-1] = Pass(task, host.job, None)
        _host_code(steps[-1], plan)
    image = files.read(host.output)
    if PLACEHOLDER in image:  # A source with no kernel and no device variable embeds nothing.
        ending = object_files.section(image, plan.section).removeprefix(PLACEHOLDER)
        if ending not in (b"", b"\0"):
            raise Declined("the compiler does not embed the fat binary as it is")
        files.write(
            host.output, object_files.replace(image, plan.section, files.read(plan.embedded) + ending)
        )
    elif any(section.name == plan.section for section, _ in object_files.sections(image)):
        raise Declined("the compiler does not embed the fat binary as it is")
    for job in plan.finishing:
        _run_tool(job, steps)
    return _made(task, method, steps)


def _require_no_stand_in(code_object: str) -> None:
    """A toolchain might leave one behind as an undefined symbol, which a loader may refuse."""
    symbols = elf.load(Path(code_object)).symbols()
    if any(symbol.name.startswith("stand_in.") and not symbol.section for symbol in symbols):
        raise Declined("this toolchain leaves a symbol of the functions that stand in for other groups")


def _device_code(step: Pass) -> list[str]:
    """An edit of a header's kernel changes the IR only of those sources that instantiate it."""
    _by_way_of_ir(step, [], functools.partial(backend.identity, step.task, step.options))
    return [step.output]


def _host_code(step: Pass, plan: jobs.HipJobs) -> list[str]:
    """An edit inside a kernel seldom changes the host's IR, but only the front end can tell."""
    files.write(placeholder := step.task.new_temporary(), PLACEHOLDER)
    _by_way_of_ir(step, plan.embedding(placeholder), digests.of_file)
    return [step.output]


def _by_way_of_ir(step: Pass, options: list[str], identity: Callable[[str], str]) -> None:
    """Only a compile from the source can locate a message of the back end."""
    if not any(map(backend.NOT_IN_IR.match, step.options)):
        step.emit(step.output, *UNOPTIMISED, *options)
        step.front_end_done.set()
        bitcode = functools.partial(files.read, step.output)
        made = backend.generate(step.task, [*step.options, *step.action], identity(step.output), bitcode)
        if made and not made.stderr:
            files.write(step.output, made.code)
            return
    step.emit(step.output, *step.action, *options)


def _run_tool(job: Job, before: list[Pass]) -> None:
    """Its messages follow those of the passes `before` it."""
    task = before[0].task
    done = task.processes.run(job)
    if done.code == 1 and "lld" in os.path.basename(job[0]) and b"undefined " in done.stderr:
        driver = os.path.basename(task.command.compiler)
        summary = f"{driver}: error: amdgcn-link command failed with exit code 1 (use -v to see invocation)\n"
        raise Failed(1, b"".join(step.stderr for step in before) + done.stderr + os.fsencode(summary))
    before[-1].stderr += diagnostics.check(task, done)


def _made(task: Task, method: MethodName, steps: list[Pass]) -> Made:
    choices = [step.choice for step in steps if step.choice]
    return Made(
        method,
        os.fsencode(task.toolchain.remarks) + b"".join(step.stderr for step in steps),
        [path for step in steps for path in step.listed],
        [step.job for step in steps],
        [note for choice in choices for note in choice.notes][:1],
        wants_header=any(choice.is_postponed for choice in choices),
    )

"""Drafts a HIP source on its precompiled opening, and its device code as groups of kernels."""

import dataclasses
import functools
import re
import shutil

from buildkit.accelerate import clang as driver
from buildkit.accelerate.clang_passes import Pass
from buildkit.accelerate.draft import clang, instances
from buildkit.accelerate.draft.clang_pass import LEFT_OUT, DraftPass
from buildkit.accelerate.kernel_groups import method
from buildkit.accelerate.kernel_groups.ir import Module, symbol_of, unescaped
from buildkit.shim.task import Compiled, Declined, Task

_SPELLING = re.compile(rb' c"(.*)\\00"')


def takes(task: Task) -> bool:
    return method.can_split(task) and clang.takes(task)


def compile(task: Task) -> Compiled:
    if task.settings.instances is None or task.is_sample:
        return clang.compile_hip(clang.passes(task), method.device_code)
    try:
        return _compile_wanted(task)
    except Declined as reason:
        task.processes.resume()
        compiled = clang.compile_hip(clang.passes(task), method.device_code)
        compiled.notes.append(f"all instances are compiled: {reason}")
        return compiled


def _compile_wanted(task: Task) -> Compiled:
    """Compiles only the wanted instances. The host's pass needs no kernel's body at all."""
    steps, plan = clang.passes(task), driver.plan_jobs(task)
    steps[-1].guard = instances.declarations()
    outcomes: dict[str, instances.Outcome] = {}
    device_code = functools.partial(method.device_code, read=functools.partial(_wanted_module, outcomes))
    has_host = task.settings.needs_host or driver.FAT_BINARY not in plan.host
    if has_host:
        compiled = clang.compile_hip(steps, device_code)
    else:
        driver.make_fat_binary(steps[:-1], plan, device_code)
        shutil.copyfile(plan.embedded, task.command.output)
        compiled = driver.result_of(steps, "draft")
    return dataclasses.replace(compiled, part=instances.part_of(outcomes.values(), has_host=has_host))


def _wanted_module(outcomes: dict[str, instances.Outcome], step: Pass) -> Module:
    """Runs a device pass's front end for the wanted instances, and adds what it left out to `outcomes`."""
    modules: list[Module] = []

    def front_end(declarations: bytes) -> instances.Outcome:
        assert isinstance(step, DraftPass)
        step.guard = declarations
        modules[:] = [method.module_of(step)]
        return _emptied(modules[0])

    wanted, together = set(step.task.settings.instances or ()), method.known_callers(step) or []
    if wanted.intersection(together):
        wanted.update(together)
    outcomes[step.output] = instances.compile_wanted(step.task, step.options, wanted, front_end)
    return modules[0]


def _emptied(module: Module) -> instances.Outcome:
    """Reads the names of the instances that were left out, and removes all their code."""
    outcome = instances.Outcome([], {})
    for name in module.kernels:
        tokens, symbol = module.entities[name].tokens, symbol_of(name)
        if b"@" + LEFT_OUT not in tokens:
            outcome.compiled.append(symbol)
            continue
        (constant,) = (token for token in tokens if b"__PRETTY_FUNCTION__" in token)
        (spelling,) = _SPELLING.findall(module.entities[constant].text)
        outcome.left_out[symbol] = unescaped(spelling).decode()
        module.empty(name)
    return outcome

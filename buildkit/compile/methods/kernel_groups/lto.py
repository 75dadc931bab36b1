"""Under the new offload driver a pass ends in bitcode, and the linker generates the code. So it does for a group."""

import os

from buildkit.base import digests, files
from buildkit.compile import cluster
from buildkit.compile.methods.api import Declined, Task
from buildkit.compile.methods.clang import jobs
from buildkit.compile.methods.clang.backend import Generated, cached
from buildkit.compile.methods.clang.frontend import Pass
from buildkit.compile.methods.kernel_groups.ir import Module
from buildkit.compile.processes import JobResult
from buildkit.compile.toolchain import Job, value


def tools(task: Task) -> tuple[Job, Job]:
    """The job that packs the bitcode, and the one that links it."""
    packing = jobs.plan(task).packing
    if len(packing) != 2 or "--emit-fatbin-only" not in packing[1]:
        raise Declined("the compiler leaves code generation to a linker that buildkit cannot run on a group")
    return packing[0], packing[1]


def generate(step: Pass, module: Module, roots: list[bytes], bitcode: Generated) -> Generated | None:
    task, (packer, linker) = step.task, tools(step.task)
    for name in set(module.reach(roots, b"@")).difference(module.kernels):
        is_function = module.entities[name].text.startswith(b"define ") and not name.startswith(b"@stand_in.")
        if is_function and name[1:].strip(b'"') in bitcode.code:
            # How many copies it makes depends on how it shares the whole file out among its threads.
            raise Declined("the linker decides what becomes of a function that is not inlined")
    linker = [word for word in linker if "lto-partitions=" not in word]

    def run(stem: str) -> JobResult:
        renamed = {step.output: [stem + ".bc"], value(packer, "-o"): [stem + ".out"]}
        renamed[value(linker, "-o")] = [stem + ".hipfb"]
        own = [word for word in packer if not word.startswith("--image=") or step.output in word]
        keep = f"--device-linker=--lto-obj-path={stem}.o"
        commands = [jobs.with_files(own, renamed), [*jobs.with_files(linker, renamed), keep]]
        done = cluster.run(task, stem, lambda: files.write(stem + ".bc", bitcode.code), commands)
        if not done.code and (not os.path.exists(stem + ".o") or os.path.exists(stem + ".o1")):
            raise Declined("the linker does not give one object for a group")
        return done

    options = [word for word in linker[1:] if task.processes.temporary not in word]
    made = cached(task, [options, digests.of_bytes(bitcode.code)], run)
    return made and made._replace(stderr=bitcode.stderr + made.stderr)

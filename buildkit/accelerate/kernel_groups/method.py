"""Compiles each device pass of a HIP source as groups of kernels: on all cores, and only those that changed."""

import contextlib
import functools
import marshal
import os
import struct
import sys
from collections.abc import Callable

from buildkit.accelerate import clang, clang_passes, remote
from buildkit.accelerate.clang_passes import Generated, Pass, cached
from buildkit.accelerate.kernel_groups import groups
from buildkit.accelerate.kernel_groups.callers import SECTION, AllocatorState, Callers
from buildkit.accelerate.kernel_groups.ir import Module, symbol_of
from buildkit.base import digests, files
from buildkit.shim import object_files
from buildkit.shim.processes import JobResult
from buildkit.shim.task import Compiled, Declined, Task
from buildkit.shim.toolchain import Job, value

# The ELF note that holds the kernels' metadata.
NOTE = struct.Struct("<III8s")
METADATA = 32
OWNER = b"AMDGPU\0\0"
# MessagePack: a map of three keys in order, the first of which holds the array of kernels.
BEFORE_KERNELS = b"\x83\xaeamdhsa.kernels"
AFTER_KERNELS = b"\xadamdhsa.target"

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
            _lto_tools(task)
        # Only the optimiser makes each group's copy of a device function private to it.
        if "-amdgpu-internalize-symbols" not in job or not OPTIMISED.intersection(job):
            raise Declined("the device code is not optimised")
    return True


def compile(task: Task) -> Compiled:
    return clang.compile_hip([Pass(task, job) for job in task.toolchain.passes], device_code)


def device_code(step: Pass, read: Callable[[Pass], Module] | None = None) -> list[str]:
    """Returns the objects of a device pass's groups, or else the pass's own output. `read` runs its front end."""
    try:
        return _compile_in_groups(step, (read or module_of)(step))
    except _NeedsSource:
        step.emit(step.output, *step.action)
        source = os.path.basename(step.task.command.source)
        step.notes.append(f"not split into kernels: the back end has a message about {source}")
        return [step.output]


def _compile_in_groups(step: Pass, module: Module) -> list[str]:
    task = step.task
    # Each group starts with its own copy of the functions and constants that it needs. Most are
    # optimised away. One that is left must exist once, so all that reach it are compiled again, together.
    split = functools.partial(groups.split, module, group_bytes=1 if task.is_sample else groups.GROUP_BYTES)
    left: set[bytes] = set()
    parts, tried, results = split(left), None, []
    while parts != tried:
        results, tried = _generate(step, module, parts), parts
        if found := {name for each in results for name in groups.left_in(module, each.code)} - left:
            left |= found
            parts = split(left)
    if any(b"ignoring invalid debug info" in each.stderr for each in results):
        raise Declined("this compiler refuses the debug info of a group of kernels")
    _note_callers(step, module, left)
    objects = _with_one_note([each.code for each in results])
    paths = [task.new_temporary(".o") for _ in objects]
    for path, code in zip(paths, objects, strict=True):
        files.write(path, object_files.exclude(code, SECTION.decode()))
    return paths


def known_callers(step: Pass) -> list[str] | None:
    """The kernels that called a function which was not inlined, when this pass last compiled all of them.

    The optimiser fits such a function to all of its callers, so a draft compiles all of these or none.
    """
    found: list[str] | None = step.task.cache.fact(_callers_key(step))
    return found


def _note_callers(step: Pass, module: Module, left: set[bytes]) -> None:
    functions = {name for name in left if module.entities[name].text.startswith(b"define ")}
    callers = [
        each for each in module.kernels if functions and functions.intersection(module.reach([each], b"@"))
    ]
    if not module.emptied:
        step.task.cache.set_fact(_callers_key(step), list(map(symbol_of, callers)))
    elif callers and known_callers(step) is None:
        raise Declined("which of them share a function is not known yet")


def _callers_key(step: Pass) -> str:
    options = [word for word in step.options if not word.startswith(clang_passes.LOCATED)]
    return digests.of_values("callers", step.task.command.source, options)


def module_of(step: Pass) -> Module:
    cache, command, modules = step.task.cache, step.task.command, list[Module]()
    key = digests.of_values("readings", sys.version, command.cwd, command.source, step.options)
    entry = cache.get("passes", key)
    known = marshal.loads(entry) if entry else {}
    action = ["-emit-llvm", "-disable-llvm-passes"]
    step.emit("-", *action, read=lambda blocks: modules.append(Module(blocks, known)))
    module = modules[-1]  # A draft may have needed a second run.
    if module.readings and not step.task.is_sample:
        cache.put("passes", key, marshal.dumps(module.readings))
    return module


def _generate(step: Pass, module: Module, parts: list[list[bytes]]) -> list[Generated]:
    task = step.task
    all_roots = [root for roots in parts for root in roots]
    callers = Callers(module, all_roots, counted=not set(step.options) >= INLINE_ALL)
    allocator = AllocatorState(module)
    parts = [roots + callers.stand_ins(roots) + allocator.stand_ins(roots) for roots in parts]
    # The largest last, to be taken first.
    waiting = sorted(range(len(parts)), key=lambda i: sum(len(module.entities[n].text) for n in parts[i]))
    results: dict[int, Generated] = {}
    doubtful: list[int] = []

    def work() -> None:
        with contextlib.suppress(IndexError):
            while not doubtful:
                index = waiting.pop()
                identity, cut = module.identity(parts[index]), functools.partial(module.cut, parts[index])
                generated = clang_passes.generate(step, identity, cut)
                if generated and "-emit-obj" not in step.action:
                    generated = _generate_by_lto(step, module, parts[index], generated)
                if generated and step.accepts(generated.stderr):
                    results[index] = generated
                else:
                    doubtful.append(index)

    step.front_end_done.set()
    cores = task.processes.jobs + min(remote.cores(task), MOST_ELSEWHERE)
    task.processes.together([work] * min(cores, len(parts)))
    if doubtful:
        raise _NeedsSource
    return [results[index] for index in range(len(parts))]


def _lto_tools(task: Task) -> tuple[Job, Job]:
    """The job that packs the bitcode, and the one that links it."""
    packing = clang.plan_jobs(task).packing
    if len(packing) != 2 or "--emit-fatbin-only" not in packing[1]:
        raise Declined("the compiler leaves code generation to a linker that buildkit cannot run on a group")
    return packing[0], packing[1]


def _generate_by_lto(step: Pass, module: Module, roots: list[bytes], bitcode: Generated) -> Generated | None:
    """Has the linker generate a group's code, as it does a whole pass's under the new offload driver."""
    task, (packer, linker) = step.task, _lto_tools(step.task)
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
        commands = [clang.with_files(own, renamed), [*clang.with_files(linker, renamed), keep]]
        done = remote.run(task, stem, lambda: files.write(stem + ".bc", bitcode.code), commands)
        if not done.code and (not os.path.exists(stem + ".o") or os.path.exists(stem + ".o1")):
            raise Declined("the linker does not give one object for a group")
        return done

    options = [word for word in linker[1:] if task.processes.temporary not in word]
    linked = cached(task, [options, digests.of_bytes(bitcode.code)], run)
    return linked and linked._replace(stderr=bitcode.stderr + linked.stderr)


def _with_one_note(objects: list[bytes]) -> list[bytes]:
    """Moves all kernels' metadata into the first object, since a runtime may read only one note."""
    notes = [object_files.section(code, ".note") for code in objects]
    counts, entries, endings = zip(*map(_read_note, notes), strict=True)
    if len(set(endings)) != 1:
        raise Declined("the groups' metadata does not agree")
    total = sum(counts)
    length = bytes([0x90 + total]) if total < 16 else b"\xdc" + total.to_bytes(2, "big")
    body = BEFORE_KERNELS + length + b"".join(entries) + endings[0]
    merged = NOTE.pack(len(b"AMDGPU\0"), len(body), METADATA, OWNER) + body + bytes(-len(body) % 4)
    contents = [merged] + [b""] * (len(objects) - 1)
    return [object_files.replace(code, ".note", note) for code, note in zip(objects, contents, strict=True)]


def _read_note(note: bytes) -> tuple[int, bytes, bytes]:
    """The number of kernels, their entries, and what follows them."""
    _, size, kind, owner = NOTE.unpack_from(note)
    body = note[NOTE.size : NOTE.size + size]
    known = (kind, owner) == (METADATA, OWNER) and len(note) - NOTE.size - size < 4
    if not (known and body.startswith(BEFORE_KERNELS) and AFTER_KERNELS in body):
        raise Declined("the device code has metadata beyond its kernels', as buffered printf does")
    array, ending = body[len(BEFORE_KERNELS) : body.rindex(AFTER_KERNELS)], body[body.rindex(AFTER_KERNELS) :]
    if array[0] == 0xDC:
        return int.from_bytes(array[1:3], "big"), array[3:], ending
    return array[0] - 0x90, array[1:], ending

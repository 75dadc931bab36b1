"""Compiles a device pass as groups of kernels: on all cores, and only those that changed."""

import contextlib
import functools
import os
import struct

from buildkit.compile import backend, elf, files, groups, ir
from buildkit.compile.callers import Callers
from buildkit.compile.frontend import Pass
from buildkit.compile.primers import SECTION, Primers
from buildkit.compile.task import Declined
from buildkit.compile.toolchain import Job

OPTIMISED = {"-O1", "-O2", "-O3", "-Os", "-Oz"}
NOTE = struct.Struct("<III8s")
METADATA = 32
OWNER = b"AMDGPU\0\0"
# MessagePack: a map of three keys in order, the first of which holds the array of kernels.
BEFORE_KERNELS = b"\x83\xaeamdhsa.kernels"
AFTER_KERNELS = b"\xadamdhsa.target"


def check_jobs(jobs: list[Job]) -> None:
    """Raises Declined if no source could be split with these flags."""
    for job in (job for job in jobs if "-fcuda-is-device" in job):
        if option := backend.obstacle(job):
            raise Declined(f"the compiler is given {option}")
        # Only the optimiser makes each group's copy of a device function private to it.
        if "-amdgpu-internalize-symbols" not in job or not OPTIMISED.intersection(job):
            raise Declined("the device code is not optimised")


def compile(step: Pass) -> list[str]:
    """The objects to link in place of the pass's one. Raises Declined if the pass must be done whole."""
    task = step.task
    stem = task.temporary(os.urandom(6).hex())
    modules: list[ir.Module] = []
    step.emit(
        "-", "-emit-llvm", "-disable-llvm-passes", read=lambda blocks: modules.append(ir.Module(blocks))
    )
    module = modules[0]
    parts = groups.split(module, 1) if task.eager else groups.split(module)
    if not parts:
        raise Declined("there is no device code")
    callers = Callers(module, (root for roots in parts for root in roots))
    primers = Primers(module)
    parts = [roots + callers.stand_ins(roots) + primers.add_for(roots) for roots in parts]

    # The largest last, to be taken first.
    waiting = sorted(range(len(parts)), key=lambda i: sum(len(module.entities[n].text) for n in parts[i]))
    made: dict[int, bytes] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                index = waiting.pop()
                identity, cut = module.identity(parts[index]), functools.partial(module.cut, parts[index])
                if code := backend.generate(step, identity, cut):
                    made[index] = code
                else:
                    waiting.clear()

    task.processes.together([work] * min(task.processes.jobs, len(parts)))
    if len(made) < len(parts):
        raise Declined("the back end gave a warning or an error, which only a whole compile can locate")
    paths = [f"{stem}-{index}.o" for index in range(len(parts))]
    for path, code in zip(paths, _with_one_note([made[index] for index in range(len(parts))]), strict=True):
        files.write(path, elf.exclude(code, SECTION))
    return paths


def _with_one_note(objects: list[bytes]) -> list[bytes]:
    """Moves all kernels' metadata into the first object: a runtime may read only one note."""
    notes = [elf.section(code, b".note") for code in objects]
    counts, entries, endings = zip(*(_read_note(note.content) for note in notes), strict=True)
    if len(set(endings)) != 1:
        raise Declined("the groups' metadata does not agree")
    total = sum(counts)
    length = bytes([0x90 + total]) if total < 16 else b"\xdc" + total.to_bytes(2, "big")
    body = BEFORE_KERNELS + length + b"".join(entries) + endings[0]
    merged = NOTE.pack(len(b"AMDGPU\0"), len(body), METADATA, OWNER) + body + bytes(-len(body) % 4)
    contents = [merged] + [b""] * (len(objects) - 1)
    return list(map(elf.replace, objects, notes, contents))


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

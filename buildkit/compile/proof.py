"""Proves a faster way of compiling on a small source, once for each toolchain and set of flags."""

import dataclasses
import os
import struct
import time
from collections.abc import Callable

from buildkit.compile import elf, files, plain, toolchain
from buildkit.compile.cache import Cache
from buildkit.compile.processes import KILLED
from buildkit.compile.task import MISREAD, Declined, Failed, Made, Task

HEADER = b"""#pragma once
#ifdef __HIP__
#define BOTH __attribute__((host, device))
#else
#define BOTH
#endif
template <class T> BOTH T blend(T a, T b, int n) { for (int i = 0; i < n; ++i) a = a * b + T(i); return a; }
inline BOTH float twice(float a) { return blend(a, 2.0f, 3); }
inline const char* file() { return __FILE__; }
"""
# Enough of the runtime to do without its headers, which take seconds to parse.
RUNTIME = b"""struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, struct ihipStream_t*);
"""
LIBRARY = b"#include <stddef.h>\n"  # Gives the preamble its first layer.
HOST = b"""#include "proof.h"
double on_host(double* values, int n) { return blend(values[0], values[1], n) + twice(float(n)); }
const char* label() { return file(); }
"""
KERNELS = b"""template <class T> __attribute__((global)) void scale(T* values, int n) {
  static __attribute__((shared)) T tile[64];
  unsigned lane = __builtin_amdgcn_workitem_id_x();
  tile[lane] = blend(values[lane], values[n], n);
  __builtin_amdgcn_s_barrier();
  values[lane] = tile[63 - lane];
}
template __attribute__((global)) void scale(float*, int);
template __attribute__((global)) void scale(int*, int);
"""
INCLUDES = {"-I": 1, "-isystem": 1, "-iquote": 1, "-idirafter": 1, "-D": 1, "-U": 1, "-include": 1}
BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
ENTRY_OFFSET = slice(16, 24)  # In a kernel descriptor: the distance to the code.


def require(task: Task, method: Callable[[Task], Made], is_hip: bool) -> None:
    """Raises Declined unless `method` gives the code of a plain compile."""
    ignored = ("-I", "-D", "-U", "-W", "-isystem", "-g", "--offload-compress")
    flags = [word for word in toolchain.without(task.command.flags, INCLUDES) if not word.startswith(ignored)]
    key = files.key("proof", task.toolchain.digest(), task.settings.accelerate, is_hip, flags)
    if task.cache.fact(key):
        return
    # A failure may have had a passing cause, such as a full disk, so it is kept for the day only.
    today = files.key(key, time.time() // 86400)
    if fault := task.cache.remember(today, lambda: _fault(task, method, is_hip, flags)):
        raise Declined(f"{task.command.compiler} failed the accelerator's self-test ({fault})")
    task.cache.set_fact(key, True)


def _fault(task: Task, method: Callable[[Task], Made], is_hip: bool, flags: list[str]) -> str:
    try:
        if not is_hip:
            small = _reference(task, flags, "proof.cpp", LIBRARY + HOST)
        else:
            try:
                small = _reference(
                    task,
                    [*flags, "-nogpuinc"],
                    "proof.hip",
                    LIBRARY + b'#include "runtime.h"\n' + HOST + KERNELS,
                )
            except Failed:  # A fork may launch its kernels in another way.
                text = b"#include <hip/hip_runtime.h>\n" + HOST + KERNELS
                small = _reference(task, task.command.flags, "proof.hip", text)
        expected = _code(files.read(small.command.output))
        files.remove(small.command.output)
        made = method(small)
        if made.notes or not os.listdir(small.cache.folder_of("headers")):
            return made.notes[0] if made.notes else "it could not precompile a header"
        if _code(files.read(small.command.output)) != expected:
            return "its code differs from a plain compile's"
    except (Declined, *MISREAD) as reason:
        return str(reason)
    except Failed as failure:
        if failure.code == KILLED:
            raise
        return "a small source did not compile"
    return ""


def _reference(task: Task, flags: list[str], name: str, text: bytes) -> Task:
    """Compiles `text` plainly, and returns the task that does it again."""
    folder = task.temporary("proof")
    os.makedirs(folder, exist_ok=True)
    for each, content in ((name, text), ("proof.h", HEADER), ("runtime.h", RUNTIME)):
        files.write(os.path.join(folder, each), content)
    output = os.path.join(folder, "proof.o")
    command = dataclasses.replace(
        task.command,
        flags=[*flags, "-w"],
        source=task.command.portable(os.path.join(folder, name)),
        output=output,
        depfile=output + ".d",
        target="proof.o",
    )
    tools = toolchain.inspect(command, task.processes, task.cache)
    cache = Cache(os.path.join(folder, "cache"), recache=False)
    small = dataclasses.replace(task, command=command, toolchain=tools, cache=cache, eager=True)
    plain.compile(small)
    return small


def _code(image: bytes) -> list[object]:
    """All that an object loads, apart from where it lies."""
    found: list[object] = []
    for section in sorted(elf.sections(image)):
        if section.name == b".hip_fatbin":
            for code_object in _code_objects(section.content):
                found.append(elf.section(code_object, b".note").content)
                found.append(
                    {name: _unplaced(name, content) for name, content in elf.symbols(code_object).items()}
                )
        elif section.flags & elf.ALLOC:
            found.append((section.name, section.content))
    return found


def _unplaced(name: bytes, content: bytes) -> bytes:
    return content[: ENTRY_OFFSET.start] + content[ENTRY_OFFSET.stop :] if name.endswith(b".kd") else content


def _code_objects(bundle: bytes) -> list[bytes]:
    if not bundle.startswith(BUNDLE):
        raise Declined("its fat binary has an unknown form")
    found, position = [], len(BUNDLE) + 8
    for _ in range(struct.unpack_from("<Q", bundle, len(BUNDLE))[0]):
        start, size, name_length = struct.unpack_from("<QQQ", bundle, position)
        position += 24 + name_length
        if size:
            found.append(bundle[start : start + size])
    return found

"""What each toolchain must show on a sample, once for each set of flags, before it is trusted."""

import os
import time
from collections.abc import Callable

from buildkit.base import digests, elf, files, offload_bundle
from buildkit.compile import recording, sample
from buildkit.compile.methods import object_files, plain
from buildkit.compile.methods.api import MISREAD, Declined, Failed, Method, Task
from buildkit.compile.processes import KILLED

HEADERS = {
    "library/blend.h": b"""#pragma once
#if defined(__HIP__) || defined(__CUDACC__)
#define BOTH __attribute__((host, device))
#else
#define BOTH
#endif
template <class T> BOTH T blend(T a, T b, int n) { for (int i = 0; i < n; ++i) a = a * b + T(i); return a; }
""",
    # Enough of the runtime to do without its headers, which take seconds to parse.
    "library/launch.h": b"""#pragma once
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, struct ihipStream_t*);
""",
    "own.h": b"""#pragma once
#include <blend.h>
inline BOTH float twice(float a) { return blend(a, 2.0f, 3); }
inline const char* file() { return __FILE__; }
""",
}
HOST = b"""#include "own.h"
double on_host(double* values, int n) { return blend(values[0], values[1], n) + twice(float(n)); }
const char* label() { return file(); }
"""
KERNELS = b"""template <class T> __attribute__((global)) void scale(T* values, int n) {
  static __attribute__((shared)) T tile[64];
  unsigned lane = __builtin_amdgcn_workitem_id_x();
  tile[lane] = blend(values[lane], values[n], n) / values[1];
  __builtin_amdgcn_s_barrier();
  values[lane] = tile[63 - lane];
}
template __attribute__((global)) void scale(float*, int);
template __attribute__((global)) void scale(int*, int);
"""
CUDA_KERNELS = b"""template <class T> __global__ void scale(T* values, int n) {
  values[threadIdx.x] = blend(values[threadIdx.x], values[n], n) / values[1];
}
void launch(float* values) { scale<<<1, 64>>>(values, 3); }
"""
ENTRY_OFFSET = slice(16, 24)  # In a kernel descriptor: the distance to the code.


def recording_gap(task: Task) -> str:
    """Why the files that this compiler reads cannot all be known; empty if they can."""
    if task.command.source.endswith(".s"):  # Nothing is preprocessed.
        return ""
    fault = _once(task, "recording", lambda: _recording_fault(task))
    return fault and f"{task.command.compiler} failed the self-test of its depfile ({fault})"


def require_same_code(task: Task, method: Method) -> None:
    """Raises Declined unless `method` gives the code and the inputs of a plain compile."""
    if fault := _once(task, method.compile.__module__, lambda: _method_fault(task, method)):
        raise Declined(f"{task.command.compiler} failed the accelerator's self-test ({fault})")


def _once(task: Task, subject: str, test: Callable[[], str]) -> str:
    suffix = os.path.splitext(task.command.source)[1]
    key = digests.of_values("self-test", subject, task.toolchain.digest(), suffix, sample.flags(task))
    if task.cache.fact(key):
        return ""

    def attempt() -> str:
        try:
            return test()
        except (Declined, *MISREAD) as reason:
            return str(reason)
        except Failed as failure:
            if failure.code == KILLED:
                raise
            return "a small source did not compile"
        finally:
            task.processes.resume()

    # A failure may have had a passing cause, such as a full disk, so it is kept for the day only.
    with task.processes.alone(key):
        fault = task.cache.remember(digests.of_values(key, time.time() // 86400), attempt)
    if not fault:
        task.cache.set_fact(key, True)
    return fault


def _recording_fault(task: Task) -> str:
    def attempt(flags: list[str]) -> str:
        small = sample.create(task, flags, b"", {})
        missing = sample.unrecorded(small, recording.record(small, plain.compile(small)).inputs.reads)
        return missing and f"it does not list {missing}"

    try:
        return attempt([*sample.flags(task), *["-nogpuinc"] * (task.toolchain.language == "hip")])
    except Failed:  # An option may have lost its value, or the compiler may need a folder.
        return attempt(task.command.flags)


def _method_fault(task: Task, method: Method) -> str:
    def reference(flags: list[str], text: bytes) -> Task:
        small = sample.create(task, flags, text, HEADERS)
        plain.compile(small)
        return small

    is_nvcc = task.toolchain.family == "nvcc"
    if is_nvcc:
        small = reference(sample.flags(task), HOST + CUDA_KERNELS)
    elif task.toolchain.language != "hip":
        small = reference(sample.flags(task), HOST)
    else:
        try:
            small = reference([*sample.flags(task), "-nogpuinc"], b"#include <launch.h>\n" + HOST + KERNELS)
        except Failed:  # A fork may launch its kernels in another way.
            small = reference(task.command.flags, b"#include <hip/hip_runtime.h>\n" + HOST + KERNELS)
    expected = _code(files.read(small.command.output))
    files.remove(small.command.output)
    made = method.compile(small)
    if made.notes:
        return made.notes[0]
    if missing := sample.unrecorded(small, recording.record(small, made).inputs.reads):
        return f"it does not list {missing}"
    return (
        ""
        if _code(files.read(small.command.output)) == expected
        else "its code differs from a plain compile's"
    )


def _code(image: bytes) -> object:
    """All that an object loads, apart from where it lies."""
    host, device = [], []
    for section, content in object_files.sections(image):
        if section.name == ".hip_fatbin" and content.startswith(offload_bundle.MAGIC):
            for entry in offload_bundle.entries(memoryview(content)):
                if code := content[entry.offset : entry.offset + entry.size]:
                    symbols = {
                        name: _unplaced(name, body) for name, body in object_files.symbols(code).items()
                    }
                    device.append((object_files.section(code, ".note").count(b".kd"), symbols))
        elif section.flags & elf.ALLOC:
            host.append((section.name, content))
    return sorted(host), device


def _unplaced(name: bytes, content: bytes) -> bytes:
    return content[: ENTRY_OFFSET.start] + content[ENTRY_OFFSET.stop :] if name.endswith(b".kd") else content

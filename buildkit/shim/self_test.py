"""What each toolchain must show on a sample, once for each set of flags, before it is trusted."""

import dataclasses
import os
import re
import time
from collections.abc import Callable

from buildkit.base import digests, elf, files, offload_bundle
from buildkit.shim import object_files, plain, recording, toolchain
from buildkit.shim.cache import Cache
from buildkit.shim.processes import KILLED
from buildkit.shim.task import MISREAD, Compiled, Declined, Failed, Method, Task

NAMING_FILES = dict.fromkeys(
    ["-I", "-isystem", "-iquote", "-idirafter", "-D", "-U", "-include", "-imacros"], 1
)
# They have no bearing on the sample, or would hide its code from the comparison.
IGNORED = re.compile(r"-[IDU]|-W(?![apl],)|-isystem|--offload-compress|-gz|-f\w+-prefix-map=|-cuid=")
DEVICE_SUFFIXES = (".cu", ".hip", ".maca", ".mlu")
OFFLOADS = " || ".join(f"defined(__{name}__)" for name in ("HIP", "CUDACC", "MACACC", "BANG"))
ON_DEVICE = " || ".join(
    f"defined(__{name}__)" for name in ("HIP_DEVICE_COMPILE", "CUDA_ARCH", "MACA_ARCH", "BANG_ARCH")
)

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
    key = digests.of_values("self-test", subject, task.toolchain.digest(), suffix, _sample_flags(task))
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
        small = _sample_task(task, flags, b"", {})
        return _unrecorded(small, plain.compile(small))

    try:
        return attempt([*_sample_flags(task), *["-nogpuinc"] * (task.toolchain.language == "hip")])
    except Failed:  # An option may have lost its value, or the compiler may need a folder.
        return attempt(task.command.flags)


def _method_fault(task: Task, method: Method) -> str:
    def reference(flags: list[str], text: bytes) -> Task:
        small = _sample_task(task, flags, text, HEADERS)
        plain.compile(small)
        return small

    if task.toolchain.family == "nvcc":
        small = reference(_sample_flags(task), HOST + CUDA_KERNELS)
    elif task.toolchain.language != "hip":
        small = reference(_sample_flags(task), HOST)
    else:
        try:
            small = reference([*_sample_flags(task), "-nogpuinc"], b"#include <launch.h>\n" + HOST + KERNELS)
        except Failed:  # A fork may launch its kernels in another way.
            small = reference(task.command.flags, b"#include <hip/hip_runtime.h>\n" + HOST + KERNELS)
    expected = _code(files.read(small.command.output))
    files.remove(small.command.output)
    compiled = method.compile(small)
    if compiled.notes:
        return compiled.notes[0]
    if fault := _unrecorded(small, compiled):
        return fault
    is_same = _code(files.read(small.command.output)) == expected
    return "" if is_same else "its code differs from a plain compile's"


def _sample_flags(task: Task) -> list[str]:
    """The command's flags that shape what the compiler does with any source."""
    kept: list[str] = []
    for word in task.command.flags:
        # What one pass alone is given counts no more than it does for all.
        if kept and kept[-1].startswith("-Xarch_") and IGNORED.match(word):
            kept.pop()
        else:
            kept.append(word)
    return [word for word in toolchain.without(kept, NAMING_FILES) if not IGNORED.match(word)]


def _sample_task(task: Task, flags: list[str], text: bytes, headers: dict[str, bytes]) -> Task:
    """The task of compiling a small source as the user's own is. Each of its passes reads a header of its own.

    `headers` are named from the source's folder; those in `library/` are system headers.
    """
    folder, conditions = task.new_temporary(), _conditions(task)
    os.makedirs(f"{folder}/library")
    for name, condition in conditions.items():
        text += f"#if {condition}\n#include <{name}>\n#endif\n".encode()
    source = f"{folder}/sample{os.path.splitext(task.command.source)[1]}"
    files.write(source, text)
    of_passes = {f"library/{name}": f"/* {name} */\n".encode() for name in conditions}
    for name, content in (of_passes | headers).items():
        files.write(f"{folder}/{name}", content)
    command = dataclasses.replace(
        task.command,
        via=[],
        flags=[*flags, "-w", "-isystem", f"{folder}/library"],
        source=task.command.portable(source),
        output=f"{folder}/sample.o",
        depfile=f"{folder}/sample.d",
        target="sample.o",
    )
    tools = toolchain.inspect(command, task.processes, task.cache)
    cache = Cache(f"{folder}/cache")
    return dataclasses.replace(task, command=command, toolchain=tools, cache=cache, is_sample=True)


def _unrecorded(task: Task, compiled: Compiled) -> str:
    """Records the sample's inputs, and says in words which pass's header is missing from them."""
    found = {os.path.basename(path) for path in recording.record(task, compiled).inputs.reads}
    if "host.h" not in found:
        return "it does not list a system header"
    as_device_code = task.command.source.endswith(DEVICE_SUFFIXES) and "c++" not in task.command.flags
    if (as_device_code or "offloads.h" in found) and not found >= _conditions(task).keys():
        return "it does not list a header that only a device pass reads"
    return ""


def _conditions(task: Task) -> dict[str, str]:
    conditions = {"host.h": f"!({ON_DEVICE})", "offloads.h": OFFLOADS, "device.h": ON_DEVICE}
    words = [*task.command.flags, *(word for job in task.toolchain.jobs for word in job)]
    for word in words:
        for arch in re.findall(r"gfx[\w-]+", word) if re.match("--(offload|cuda-gpu)-arch=", word) else ():
            conditions[f"{arch}.h"] = f"defined(__{arch.replace('-', '_')}__)"
        if number := re.fullmatch(r"-D__CUDA_ARCH__=(\d+)", word):
            conditions[f"sm_{number[1]}.h"] = f"__CUDA_ARCH__ == {number[1]}"
    return conditions


def _code(image: bytes) -> object:
    """All that an object loads, apart from where it lies."""
    host, device = [], []
    for section, content in object_files.sections(image):
        if section.name == ".hip_fatbin" and content.startswith(offload_bundle.MAGIC):
            for entry in offload_bundle.entries(memoryview(content)):
                if code := content[entry.offset : entry.offset + entry.size]:
                    symbols = object_files.symbols(code)
                    unplaced = {name: _unplaced(name, body) for name, body in symbols.items()}
                    device.append((object_files.section(code, ".note").count(b".kd"), unplaced))
        elif section.flags & elf.ALLOC:
            host.append((section.name, content))
    return sorted(host), device


def _unplaced(name: bytes, content: bytes) -> bytes:
    return content[: ENTRY_OFFSET.start] + content[ENTRY_OFFSET.stop :] if name.endswith(b".kd") else content

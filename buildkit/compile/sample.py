"""A small source for a self-test, compiled as the user's own is. Each of its passes reads a header of its own."""

import dataclasses
import os
import re

from buildkit.base import files
from buildkit.compile import toolchain
from buildkit.compile.cache import Cache
from buildkit.compile.methods.api import Task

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


def flags(task: Task) -> list[str]:
    """Those of the command that shape what the compiler does with any source."""
    kept: list[str] = []
    for word in task.command.flags:
        # What one pass alone is given counts no more than it does for all.
        if kept and kept[-1].startswith("-Xarch_") and IGNORED.match(word):
            kept.pop()
        else:
            kept.append(word)
    return [word for word in toolchain.without(kept, NAMING_FILES) if not IGNORED.match(word)]


def create(task: Task, flags: list[str], text: bytes, headers: dict[str, bytes]) -> Task:
    """`headers` are named from the source's folder; those in `library/` are system headers."""
    folder, conditions = task.new_temporary(), _conditions(task)
    os.makedirs(f"{folder}/library")
    for name, condition in conditions.items():
        text += f"#if {condition}\n#include <{name}>\n#endif\n".encode()
    source = f"{folder}/sample{os.path.splitext(task.command.source)[1]}"
    files.write(source, text)
    for name, content in {
        **{f"library/{name}": f"/* {name} */\n".encode() for name in conditions},
        **headers,
    }.items():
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


def unrecorded(task: Task, reads: dict[str, str]) -> str:
    """Which pass's header is missing from what was recorded of the sample, in words."""
    found = {os.path.basename(path) for path in reads}
    if "host.h" not in found:
        return "a system header"
    as_device_code = task.command.source.endswith(DEVICE_SUFFIXES) and "c++" not in task.command.flags
    if (as_device_code or "offloads.h" in found) and not found >= _conditions(task).keys():
        return "a header that only a device pass reads"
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

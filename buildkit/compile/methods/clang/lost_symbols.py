"""Checks that a precompiled header has cost no device variable.

Clang does not store which device variables a header's host code uses. Without that, a static or
inline one is neither kept nor registered, and kernels are given its initial value as a constant.
"""

import functools
import os
import re
from array import array
from collections import Counter

import xxhash

from buildkit.base import digests, elf, files
from buildkit.compile.methods import object_files
from buildkit.compile.methods.api import Declined, Task
from buildkit.compile.methods.clang.backend import FRONT_END
from buildkit.compile.methods.precompiled.headers import SUFFIX
from buildkit.compile.toolchain import Job, without

SYMBOL = re.compile(rb"^(?:@\S+ = [\w ()]*?(?:global|constant|alias) |define [^@]*@[^(]*)", re.MULTILINE)
NUMBER = re.compile(rb"(?<=[@%.])\d+")
FILE_MARKER = re.compile(rb'^# \d+ "(.*)".*\n', re.MULTILINE)


def on_device(task: Task, options: Job, language: Job, path: str, preprocessed: bytes, made_by: Job) -> str:
    """What was lost, in words. It takes a second parse, unless each line has been through one already."""
    if "-fcuda-is-device" not in options:
        return ""
    key = digests.of_values("checked lines", task.toolchain.digest(), without(options, FRONT_END), made_by)
    lines = _lines(preprocessed)
    with task.processes.alone(key):
        checked = set(array("Q", task.cache.get("facts", key) or b""))
        if lines <= checked:
            return ""
        starts = (["-include", path], ["-include-pch", path + SUFFIX])
        expected, found = task.processes.together(
            [functools.partial(_symbols, task, [*options, *start, *language]) for start in starts]
        )
        if expected != found:
            names = re.findall(rb"@([^\s(]+)", b" ".join((expected - found) + (found - expected)))
            return f"clang would lose track of {os.fsdecode(max(names, key=lambda name: b'hip' not in name))}"
        task.cache.put("facts", key, array("Q", checked | lines).tobytes())
    return ""


def on_host(host: bytes, devices: list[bytes]) -> bool:
    """Whether the host's object may have a variable of the device code that it does not register by name."""
    strings = b"".join(
        content for each, content in object_files.sections(host) if each.name.startswith(".rodata")
    )
    # Labels such as that of a string literal are the compiler's, and have the same names on both sides.
    names = (
        name for name in object_files.symbols(host, elf.OBJECT) if not name.startswith((b"__hip_", b".L"))
    )
    return any(name + b"\0" not in strings and any(name in device for device in devices) for name in names)


def _lines(preprocessed: bytes) -> set[int]:
    """A digest of each line together with the name of its file."""
    _, *parts = FILE_MARKER.split(preprocessed)
    seeds = map(xxhash.xxh3_64_intdigest, parts[::2])
    return {
        xxhash.xxh3_64_intdigest(line, seed)
        for seed, text in zip(seeds, parts[1::2], strict=True)
        for line in map(bytes.strip, text.split(b"\n"))
        if line
    }


def _symbols(task: Task, argv: Job) -> Counter[bytes]:
    """Those of an empty source."""
    output = task.new_temporary(".ll")
    if task.processes.run([*argv, os.devnull, "-w", "-emit-llvm", "-disable-llvm-passes", "-o", output]).code:
        raise Declined("the libraries that the source includes do not compile by themselves")
    return Counter(NUMBER.sub(b"", symbol) for symbol in SYMBOL.findall(files.read(output)))

"""Compiles the host's half of a CUDA source, unless only the fat binary in it is new."""

import os
import re

from buildkit.base import digests, files
from buildkit.compile.methods import flags
from buildkit.compile.methods.api import Declined, Task
from buildkit.compile.methods.nvcc.steps import Step, without_folder

DATA = re.compile(rb'(?:^"\.quad [0-9a-fx,]+\\n"\n)+', re.MULTILINE)
SIZE = re.compile(rb"(?<=unsigned long long fatbinData\[)\d+")
PLACEHOLDER = b".quad the_fat_binary_comes_later"
STUB_START = re.compile(rb'^# 1 "[^"\n]*\.cudafe1\.stub\.c"', re.MULTILINE)
TEMPORARY_NAME = re.compile(rb"\b__T\d+\b")


def require_known(task: Task, step: Step) -> None:
    if not any(os.path.basename(path) == "cc1plus" for path in task.toolchain.reads):
        raise Declined("nvcc's host compiler is not GCC")
    flags.require_only_known([word for word in step.argv[1:-3] if word != "-c"])


def compile(task: Task, step: Step, fat_binary: str) -> bytes:
    """`fat_binary` is the C file that the step includes. Returns the messages."""
    text = files.read(fat_binary)
    blocks = DATA.findall(text)
    if len(blocks) != 1:
        raise Declined("nvcc embeds the fat binary in a way that buildkit does not know")
    files.write(fat_binary, SIZE.sub(b"", text.replace(blocks[0], b'"%s\\n"\n' % PLACEHOLDER)))
    *options, source, _, output = step.argv
    options.remove("-c")
    assembly, stderr = _assembly(task, step._replace(argv=options), source)
    if assembly.count(PLACEHOLDER) != 1:
        raise Declined("the host compiler does not embed the fat binary as it is")
    data = blocks[0].replace(b'\\n"', b"").replace(b'"', b"")
    files.write(path := task.new_temporary(".s"), assembly.replace(PLACEHOLDER, data))
    return stderr + step._replace(argv=options).run(task, "-c", "-x", "assembler", path, "-o", output)


def _assembly(task: Task, compiler: Step, source: str) -> tuple[bytes, bytes]:
    """It is keyed on the preprocessed text, which lacks the kernels' bodies."""
    compiler.run(task, "-E", "-w", source, "-o", path := task.new_temporary())
    text = _renumbered(without_folder(files.read(path)))
    key = digests.of_values(
        task.toolchain.digest(), task.command.cwd, compiler.argv[1:], digests.of_bytes(text)
    )
    if known := task.cache.get("objects", key):
        return known, b""
    stderr = compiler.run(task, "-S", source, "-o", path)
    assembly = files.read(path)
    if not stderr:  # Messages quote the source.
        task.cache.put("objects", key, assembly)
    return assembly, stderr


def _renumbered(text: bytes) -> bytes:
    """The stub file's own names count up from wherever the device code left off."""
    start = found.start() if (found := STUB_START.search(text)) else len(text)
    numbers: dict[bytes, int] = {}
    stub = TEMPORARY_NAME.sub(lambda name: b"__T%d" % numbers.setdefault(name[0], len(numbers)), text[start:])
    return text[:start] + stub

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


class Half:
    """The step includes the fat binary as a C file, which is data in a frame. The frame seldom changes."""

    def __init__(self, task: Task, step: Step, fat_binary: str) -> None:
        self._task, self._fat_binary = task, fat_binary
        *options, self._source, _, self._output = step.argv
        options.remove("-c")
        self._compiler = step._replace(argv=options)
        self._key = digests.of_values("frame", task.toolchain.digest(), task.command.flags)
        self._made: dict[bytes, tuple[bytes, bytes]] = {}

    def start_early(self) -> None:
        """While the device code is still being assembled, on the frame of the last compile."""
        if frame := self._task.cache.get("facts", self._key):
            self._compile(frame)

    def finish(self) -> bytes:
        """Returns the messages."""
        task, text = self._task, files.read(self._fat_binary)
        blocks = DATA.findall(text)
        if len(blocks) != 1:
            raise Declined("nvcc embeds the fat binary in a way that buildkit does not know")
        frame = SIZE.sub(b"", text.replace(blocks[0], b'"%s\\n"\n' % PLACEHOLDER))
        assembly, stderr = self._compile(frame)
        if assembly.count(PLACEHOLDER) != 1:
            raise Declined("the host compiler does not embed the fat binary as it is")
        task.cache.put("facts", self._key, frame)
        data = blocks[0].replace(b'\\n"', b"").replace(b'"', b"")
        files.write(path := task.new_temporary(".s"), assembly.replace(PLACEHOLDER, data))
        return stderr + self._compiler.run(task, "-c", "-x", "assembler", path, "-o", self._output)

    def _compile(self, frame: bytes) -> tuple[bytes, bytes]:
        if frame not in self._made:
            files.write(self._fat_binary, frame)
            self._made[frame] = _assembly(self._task, self._compiler, self._source)
        return self._made[frame]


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

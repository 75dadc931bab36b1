"""Runs one of clang's passes, and turns unoptimised IR into an object unless it has been compiled before."""

import os
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

from buildkit.accelerate import diagnostics, parts, remote
from buildkit.base import digests, files
from buildkit.shim import depfile, inputs
from buildkit.shim.processes import JobResult, Reader
from buildkit.shim.task import Task
from buildkit.shim.toolchain import PASS_OUTPUTS, Job, listing_to, value, without

# Clang derives code generation options from these, but only when it parses source.
NOT_IN_IR = re.compile(
    "-ffp-contract=fast$|-ffast-math|-funsafe-math|-menable-|-fapprox-func|-ffinite-math-only"
    "|-fno-signed-zeros|-mreassociate"
)
FRONT_END = dict.fromkeys(["-D", "-U", "-I", "-isystem", "-iquote", "-idirafter", "-include"], 1)
FRONT_END |= {"-internal-isystem": 1, "-internal-externc-isystem": 1, "-main-file-name": 1}
LOCATED = ("-cuid=", "-fdebug-compilation-dir", "-fdebug-prefix-map", "-fcoverage-", "-fmacro-prefix-map=")
OFFLOAD_OBJECT = "-fembed-offload-object="
# The IR holds this bound already, and clang would warn that it has no use for it.
APPLIED = "--gpu-max-threads-per-block="
# The back end must say all that it has to: a pragma in the source may undo a -Wno-, though not a -w.
WARNING_OPTION = "-W"
SOURCE_LOCATION = re.compile(rb", !srcloc (!\d+)")
NUMBERS = re.compile(rb"^(!\d+) = !\{i(?:32|64) \d+(?:, i(?:32|64) \d+)*\}$", re.MULTILINE)


class Pass:
    """One of clang's -cc1 passes over the whole source, run as the driver would run it."""

    def __init__(self, task: Task, job: Job) -> None:
        self.task, self.job = task, job
        self.action = [word for word in job if word in ("-emit-obj", "-emit-llvm-bc", "-emit-llvm-uselists")]
        self.output = value(job, "-o")
        self.options = [
            word for word in without(job[:-3], PASS_OUTPUTS) if not word.startswith(OFFLOAD_OBJECT)
        ]
        self.stderr = b""
        self.listed: list[str] = []
        self.scanned = inputs.Reads()
        self.notes: list[str] = []
        self.front_end_done = threading.Event()

    def emit(self, output: str, *action: str, read: Reader | None = None) -> None:
        """Compiles the source. The messages of the latest call stand for the pass."""
        listing = self.task.new_temporary(".d")
        done = self.run(self.options, [*action, *listing_to(listing), "-o", output], read)
        self.stderr = diagnostics.check(self.task, done)
        self.listed = depfile.read(listing)

    def run(
        self, options: Job, action: Job, read: Reader | None = None, *, is_public: bool = True
    ) -> JobResult:
        if "-disable-llvm-passes" in action:  # It frees memory for a back end that will not run.
            options = without(options, {"-clear-ast-before-backend": 0})
        argv = [*options, *action, *self.job[-3:]]
        return self.task.processes.run(argv, read=read, public=is_public and not self.task.is_sample)

    def read_ahead(self) -> None:
        inputs.read_ahead(self.task.command, (path for path in self.listed if path not in self.scanned.reads))

    def accepts(self, messages: bytes) -> bool:
        """Whether code that a back end made from this pass's IR counts, although it came with these messages.

        IR has none of the source's pragmas, which may turn a message into an error or silence it.
        """
        return not messages


class Generated(NamedTuple):
    code: bytes
    stderr: bytes


def identity(step: Pass, bitcode: str) -> str:
    """A digest of a file of IR, without the source offsets that locate an `asm`: any edit above shifts them."""
    task, options, path = step.task, step.options, step.task.new_temporary()
    as_text = ["-emit-llvm", "-emit-llvm-uselists", "-disable-llvm-passes", "-o", path]
    argv = [*options[:2], "-triple", value(options, "-triple"), *as_text, "-x", "ir", bitcode]
    if task.processes.run(argv).code:
        return digests.of_file(bitcode)
    text = files.read(path).partition(b"\n")[2]  # The first line names the temporary file.
    offsets = set(SOURCE_LOCATION.findall(text))
    code, start, nodes = text.partition(b"\n!0 = ")
    kept = NUMBERS.sub(lambda node: node[1] if node[1] in offsets else node[0], start + nodes)
    return digests.of_values(digests.of_bytes(code), digests.of_bytes(kept))


def generate(step: Pass, identity: str, ir: Callable[[], bytes]) -> Generated | None:
    """Runs the back end with a pass's options and action. None after an error, which only the source can locate."""
    task, options = step.task, without([*step.options, *step.action], FRONT_END)
    options = [word for word in options if not word.startswith((*LOCATED, APPLIED, WARNING_OPTION))]

    def run(stem: str) -> JobResult:
        commands = _commands(options, stem + ".ir", stem + ".o")
        done = remote.run(task, stem, lambda: files.write(stem + ".ir", ir()), commands)
        files.remove(stem + ".ir")
        return done

    return cached(task, [options[1:], identity], run)


def cached(task: Task, identity: object, run: Callable[[str], JobResult]) -> Generated | None:
    """The object of this identity. If it is new, `run` is given a path, and writes it to that path plus `.o`."""
    key = digests.of_values(task.toolchain.digest(), identity)

    def make() -> list[bytes]:
        stem = task.new_temporary()
        done = run(stem)
        return [] if done.code else [files.read(stem + ".o"), done.stderr]

    outputs = parts.get(task, key, make)
    return Generated(*outputs) if outputs else None


def _commands(options: Job, path: str, output: str) -> list[Job]:
    if not any(map(NOT_IN_IR.match, options)):
        return [[*options, "-o", output, "-x", "ir", path]]
    # So the IR is linked into an empty source, which takes bitcode only.
    bitcode = ["-emit-llvm-bc", "-emit-llvm-uselists", "-disable-llvm-passes", "-o", output + ".bc"]
    linked = ["-mlink-bitcode-file", output + ".bc", "-o", output, "-x", "c++", os.devnull]
    inactive = without(options, {"-emit-obj": 0, "-emit-llvm-bc": 0})
    return [[*inactive, *bitcode, "-x", "ir", path], [*options, *linked]]

"""Turns unoptimised IR into an object, unless the same IR has been compiled before."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from buildkit.base import digests, files
from buildkit.compile import cluster
from buildkit.compile.methods import made_once
from buildkit.compile.methods.api import Task
from buildkit.compile.processes import JobResult
from buildkit.compile.toolchain import Job, value, without

# Clang derives code generation options from these, but only when it parses source.
NOT_IN_IR = re.compile(
    "-ffp-contract=fast$|-ffast-math|-funsafe-math|-menable-|-fapprox-func|-ffinite-math-only"
    "|-fno-signed-zeros|-mreassociate"
)
FRONT_END = dict.fromkeys(["-D", "-U", "-I", "-isystem", "-iquote", "-idirafter", "-include"], 1)
FRONT_END |= {"-internal-isystem": 1, "-internal-externc-isystem": 1, "-main-file-name": 1}
LOCATED = ("-cuid=", "-fdebug-compilation-dir", "-fdebug-prefix-map", "-fcoverage-", "-fmacro-prefix-map=")
# The IR holds this bound already, and clang would warn that it has no use for it.
APPLIED = "--gpu-max-threads-per-block="
# The back end must say all that it has to: a pragma in the source may undo a -Wno-, though not a -w.
WARNING_OPTION = "-W"
SOURCE_LOCATION = re.compile(rb", !srcloc (!\d+)")
NUMBERS = re.compile(rb"^(!\d+) = !\{i(?:32|64) \d+(?:, i(?:32|64) \d+)*\}$", re.MULTILINE)


class Generated(NamedTuple):
    code: bytes
    stderr: bytes


def identity(task: Task, options: Job, bitcode: str) -> str:
    """Of a file of IR, without the source offsets that locate an `asm`: any edit above it shifts them."""
    as_text = [
        "-emit-llvm",
        "-emit-llvm-uselists",
        "-disable-llvm-passes",
        "-o",
        path := task.new_temporary(),
    ]
    if task.processes.run(
        [*options[:2], "-triple", value(options, "-triple"), *as_text, "-x", "ir", bitcode]
    ).code:
        return digests.of_file(bitcode)
    text = files.read(path).partition(b"\n")[2]  # The first line names the temporary file.
    offsets = set(SOURCE_LOCATION.findall(text))
    code, start, nodes = text.partition(b"\n!0 = ")
    kept = NUMBERS.sub(lambda node: node[1] if node[1] in offsets else node[0], start + nodes)
    return digests.of_values(digests.of_bytes(code), digests.of_bytes(kept))


def generate(task: Task, options: Job, identity: str, ir: Callable[[], bytes]) -> Generated | None:
    """`options` are the pass's, with its action. None after an error, which only the source can locate."""
    dropped = (*LOCATED, APPLIED, WARNING_OPTION)
    options = [word for word in without(options, FRONT_END) if not word.startswith(dropped)]

    def run(stem: str) -> JobResult:
        commands = _commands(options, stem + ".ir", stem + ".o")
        done = cluster.run(task, stem, lambda: files.write(stem + ".ir", ir()), commands)
        files.remove(stem + ".ir")
        return done

    return cached(task, [options[1:], identity], run)


def cached(task: Task, identity: object, run: Callable[[str], JobResult]) -> Generated | None:
    """`run` is given a path, and writes its object to that path plus `.o`."""
    key = digests.of_values(task.toolchain.digest(), identity)

    def make() -> bytes:
        done = run(stem := task.new_temporary())
        return b"" if done.code else done.stderr.replace(b"\0", b"") + b"\0" + files.read(stem + ".o")

    if not (entry := made_once.get(task, key, make)):
        return None
    stderr, _, code = entry.partition(b"\0")
    return Generated(code, stderr)


def _commands(options: Job, path: str, output: str) -> list[Job]:
    if not any(map(NOT_IN_IR.match, options)):
        return [[*options, "-o", output, "-x", "ir", path]]
    # So the IR is linked into an empty source, which takes bitcode only.
    bitcode = ["-emit-llvm-bc", "-emit-llvm-uselists", "-disable-llvm-passes", "-o", output + ".bc"]
    linked = ["-mlink-bitcode-file", output + ".bc", "-o", output, "-x", "c++", os.devnull]
    inactive = without(options, {"-emit-obj": 0, "-emit-llvm-bc": 0})
    return [[*inactive, *bitcode, "-x", "ir", path], [*options, *linked]]

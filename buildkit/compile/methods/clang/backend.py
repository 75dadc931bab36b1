"""Turns unoptimised IR into an object, unless the same IR has been compiled before."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from buildkit.compile import files
from buildkit.compile.methods.api import Task
from buildkit.compile.processes import Finished
from buildkit.compile.toolchain import Job, without

# Clang derives code generation options from these, but only when it parses source.
NOT_IN_IR = re.compile(
    "-ffp-contract=fast$|-ffast-math|-funsafe-math|-menable-|-fapprox-func|-ffinite-math-only"
    "|-fno-signed-zeros|-mreassociate"
)
FRONT_END = dict.fromkeys(["-D", "-U", "-I", "-isystem", "-iquote", "-idirafter", "-include"], 1)
FRONT_END |= {"-internal-isystem": 1, "-internal-externc-isystem": 1, "-main-file-name": 1}
LOCATED = ("-cuid=", "-fdebug-compilation-dir", "-fdebug-prefix-map", "-fcoverage-", "-fmacro-prefix-map=")


class Generated(NamedTuple):
    code: bytes
    stderr: bytes


def generate(task: Task, options: Job, identity: str, ir: Callable[[], bytes]) -> Generated | None:
    """`options` are the pass's, with its action. None after an error, which only the source can locate."""
    options = [word for word in without(options, FRONT_END) if not word.startswith(LOCATED)]

    def run(stem: str) -> Finished:
        files.write(stem + ".ir", ir())
        done = _run(task, options, stem + ".ir", stem + ".o")
        files.remove(stem + ".ir")
        return done

    return cached(task, [options[1:], identity], run)


def cached(task: Task, identity: object, run: Callable[[str], Finished]) -> Generated | None:
    """`run` is given a path, and writes its object to that path plus `.o`."""
    key = files.key(task.toolchain.digest(), identity)
    entry = task.cache.get("objects", key)
    if entry is None:
        stem = task.new_temporary()
        done = run(stem)
        if done.code:
            return None
        entry = done.stderr.replace(b"\0", b"") + b"\0" + files.read(stem + ".o")
        task.cache.put("objects", key, entry)
    stderr, _, code = entry.partition(b"\0")
    return Generated(code, stderr)


def _run(task: Task, options: Job, path: str, output: str) -> Finished:
    if not any(map(NOT_IN_IR.match, options)):
        return task.processes.run([*options, "-o", output, "-x", "ir", path])
    # So the IR is linked into an empty source, which takes bitcode only.
    bitcode = ["-emit-llvm-bc", "-emit-llvm-uselists", "-disable-llvm-passes", "-o", output + ".bc"]
    done = task.processes.run([*without(options, {"-emit-obj": 0}), *bitcode, "-x", "ir", path])
    linked = ["-mlink-bitcode-file", output + ".bc", "-o", output, "-x", "c++", os.devnull]
    return done if done.code else task.processes.run([*options, *linked])

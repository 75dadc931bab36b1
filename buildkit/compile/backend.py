"""Turns unoptimised IR into an object, unless the same IR has been compiled before."""

import os
import re
from collections.abc import Callable

from buildkit.compile import files
from buildkit.compile.frontend import Pass
from buildkit.compile.toolchain import Job, without

# Clang derives code generation options from these, but only when it parses source.
NOT_IN_IR = re.compile(
    "-ffp-contract=fast$|-ffast-math|-funsafe-math|-menable-|-fapprox-func|-ffinite-math-only"
    "|-fno-signed-zeros|-mreassociate|-debug-info-kind|-emit-llvm-bc"
)
FRONT_END = dict.fromkeys(["-D", "-U", "-I", "-isystem", "-iquote", "-idirafter", "-include", "-MT"], 1)
FRONT_END |= {"-internal-isystem": 1, "-internal-externc-isystem": 1, "-main-file-name": 1}
FRONT_END |= {"-sys-header-deps": 0}


def obstacle(job: Job) -> str | None:
    """The option, if any, that keeps this pass from being done in two stages."""
    return next(filter(NOT_IN_IR.match, job), None)


def generate(step: Pass, identity: str, ir: Callable[[], bytes]) -> bytes | None:
    """None if the back end had anything to say: only a compile from source can tell where."""
    task = step.task
    located = ("-cuid=", "-fdebug-", "-fcoverage-", "-fmacro-prefix-map=")
    options = [word for word in without(step.options, FRONT_END) if not word.startswith(located)]
    key = files.key(task.toolchain.digest(), options[1:], identity)
    code = task.cache.get("objects", key)
    if code is None:
        stem = task.temporary(os.urandom(6).hex())
        files.write(stem + ".ir", ir())
        done = task.processes.run([*options, "-emit-obj", "-o", stem + ".o", "-x", "ir", stem + ".ir"])
        files.remove(stem + ".ir")
        if done.code:
            return None
        code = b"" if done.stderr else files.read(stem + ".o")
        task.cache.put("objects", key, code)
    return code or None

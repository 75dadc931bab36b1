"""Links one object file into a library of its own, so that it can be read as any library is."""

import os
from pathlib import Path

from buildkit.base import process
from buildkit.base.elf import THREAD_LOCAL, Elf, Symbol

# Code that a later link would compile or unpack. A link of host code alone drops it.
_DEFERRED = (".llvm.offloading", "__CLANG_OFFLOAD_BUNDLE__", ".gnu.lto_", ".llvm.lto")
_VISIBILITY = 3
# So that an address inside another file's array still lies in that array's stand-in.
_STAND_IN_BYTES = 1 << 16


def alone(path: Path, code: Elf, library: Path) -> Path:
    """Writes `library`, and a file beside it, with binutils' as and ld."""
    # A library may leave a symbol undefined only if it is not hidden, and `__dso_handle` always is.
    hidden = sorted(each for each in code.symbols() if not each.section and each.other & _VISIBILITY)
    stand_ins, env = library.with_suffix(".o"), {**os.environ, "LC_ALL": "C"}
    process.run(["as", "-o", stand_ins], input="".join(map(_stand_in, hidden)), env=env).check("link")
    command = [
        "ld",
        "-shared",
        "--strip-debug",
        "-z",
        "noexecstack",
        "-o",
        library,
        path.absolute(),
        stand_ins,
    ]
    process.run([str(word) for word in command], env=env).check("link")
    return library


def deferred_code(code: Elf) -> list[memoryview]:
    return [code.content(section) for section in code.sections if section.name.startswith(_DEFERRED)]


def _stand_in(symbol: Symbol) -> str:
    name = f'"{symbol.name}"'
    section = '.section .tbss,"awT",@nobits' if symbol.type == THREAD_LOCAL else ".bss"
    declaration = f".globl {name}\n.type {name},@object\n.size {name},{_STAND_IN_BYTES}"
    return f"{section}\n{declaration}\n{name}: .zero {_STAND_IN_BYTES}\n"

"""Private copies of a build's libraries, made so that several builds can be loaded into one process.

torch refuses a second library for one namespace. A small shim therefore stands in front of the
functions that open one, and adds a suffix to the name.
"""

import os
import shutil
import struct
from pathlib import Path

from buildkit.base import elf, process
from buildkit.base.errors import BuildkitError
from buildkit.install import probe
from buildkit.model.project import Project
from buildkit.tune.subject import Subject

_CONSTRUCTOR, _STABLE = "_ZN5torch7LibraryC", "aoti_torch_library_init_"
_GNU_UNIQUE, _WEAK = 10, 2
_SYMBOL_SIZE, _INFO_OFFSET = 24, 4
# All of these take at most six arguments, each in a register.
_SHIM = """#include <string>
char buildkit_suffix[32];
static std::string renamed(std::string name) { return name == "_" ? name : name + buildkit_suffix; }
using Word = const void*;
using Function = int (*)(Word, Word, Word, Word, Word, Word);
"""
_STAND_IN = """Function buildkit_real_{number};
extern "C" int {symbol}(Word a, Word b, Word c, Word d, Word e, Word f) {{
  {body}
}}
"""
_FOR_CONSTRUCTOR = (
    "std::string name = renamed(*(const std::string*)c);\n  return buildkit_real_{}(a, b, &name, d, e, f);"
)
_FOR_STABLE = "return buildkit_real_{}(renamed((const char*)a).c_str(), b, c, d, e, f);"


class Unshareable(Exception):
    """Why two builds need a process each."""


def copy(project: Project, subject: Subject, folder: Path) -> Path:
    """Returns the package as the subject would have it. The loader knows a file by its inode, hence the copies."""
    copies = {}
    (folder / "files").mkdir(parents=True)
    for number, (path, file) in enumerate(subject.files.items()):
        copies[path] = Path(shutil.copyfile(file, folder / "files" / f"{number}-{Path(path).name}"))
        if path in subject.libraries:
            _weaken(copies[path])
    return probe.make_view(project, copies, folder / "view")


def _weaken(library: Path) -> None:
    """GCC marks the statics of inline functions as unique, and the loader binds those to the first build."""
    parsed = elf.load(library)
    with open(library, "r+b") as stream:
        for table in parsed.of_type(elf.DYNSYM):
            for number, info in enumerate(bytes(parsed.content(table))[_INFO_OFFSET::_SYMBOL_SIZE]):
                if info >> 4 == _GNU_UNIQUE:
                    place = table.offset + number * _SYMBOL_SIZE + _INFO_OFFSET
                    os.pwrite(stream.fileno(), struct.pack("B", _WEAK << 4 | info & 0xF), place)


def openers(libraries: list[Path]) -> list[str]:
    """The functions by which these open torch libraries."""
    parsed = list(map(elf.load, libraries))
    stems = {path.name.partition(".so")[0] for path in libraries}
    if helpers := [name for each in parsed for name in each.needed() if name.partition(".so")[0] in stems]:
        raise Unshareable(f"both need a {helpers[0]} of their own")
    names = {symbol.name for each in parsed for symbol in each.symbols(exported=True) if not symbol.section}
    if found := sorted(name for name in names if name.startswith((_CONSTRUCTOR, _STABLE))):
        return found
    raise Unshareable("they register their ops in a way that buildkit does not know")


def shim(symbols: list[str], folder: Path, env: dict[str, str]) -> Path:
    text = _SHIM
    for number, symbol in enumerate(symbols):
        body = (_FOR_STABLE if symbol.startswith(_STABLE) else _FOR_CONSTRUCTOR).format(number)
        text += _STAND_IN.format(number=number, symbol=symbol, body=body)
    is_old_abi = any(symbol.startswith(_CONSTRUCTOR) and "cxx11" not in symbol for symbol in symbols)
    path = folder / "shim.so"
    command = [
        "c++",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(not is_old_abi)}",
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        "-o",
        path,
    ]
    try:
        process.run(list(map(str, command)), env=env, input=text).check("compile")
    except BuildkitError:
        raise Unshareable("that takes a C++ compiler, and `c++` does not work here") from None
    return path

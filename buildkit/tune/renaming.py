"""Lets one process load several builds, by giving the ops of each a namespace of their own.

torch refuses a second library for one namespace. So a small shim stands in front of the functions that open one,
and adds a suffix to the name.
"""

from pathlib import Path

from buildkit.base import elf, process
from buildkit.base.errors import BuildkitError

_CONSTRUCTOR, _STABLE = "_ZN5torch7LibraryC", "aoti_torch_library_init_"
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


def library_openers(libraries: list[Path]) -> list[str]:
    """The functions by which these open torch libraries."""
    parsed = list(map(elf.load, libraries))
    stems = {path.name.partition(".so")[0] for path in libraries}
    if helpers := [name for each in parsed for name in each.needed() if name.partition(".so")[0] in stems]:
        raise Unshareable(f"both need a {helpers[0]} of their own")
    names = {symbol.name for each in parsed for symbol in each.symbols(exported=True) if not symbol.section}
    if found := sorted(name for name in names if name.startswith((_CONSTRUCTOR, _STABLE))):
        return found
    raise Unshareable("they register their ops in a way that buildkit does not know")


def compile_shim(symbols: list[str], folder: Path, env: dict[str, str]) -> str:
    text = _SHIM
    for number, symbol in enumerate(symbols):
        body = (_FOR_STABLE if symbol.startswith(_STABLE) else _FOR_CONSTRUCTOR).format(number)
        text += _STAND_IN.format(number=number, symbol=symbol, body=body)
    is_old_abi = any(symbol.startswith(_CONSTRUCTOR) and "cxx11" not in symbol for symbol in symbols)
    path = str(folder / "shim.so")
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(not is_old_abi)}"
    command = ["c++", abi, "-shared", "-fPIC", "-xc++", "-", "-o", path]
    try:
        process.run(command, env=env, input=text).check("compile")
    except BuildkitError:
        raise Unshareable("that takes a C++ compiler, and `c++` does not work here") from None
    return path

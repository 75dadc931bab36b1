"""Kernels' names: mangled, demangled, and as people call them."""

import re
from collections.abc import Iterable

from buildkit.base import process
from buildkit.base.errors import UsageError

# Older demanglers do not know _Float16 and __bf16. A vendor type takes a substitution slot, so two
# built-in types that no kernel uses stand in for them.
_STAND_INS = {"DF16_": ("Dd", "decimal64", "_Float16"), "DF16b": ("De", "decimal128", "__bf16")}
_INNERMOST = re.compile(r"<[^<>]*>")
_PART = re.compile(r"L?(\d+)")
_CLONE = re.compile(r"( ?\[clone [^\]]*\]|\.kd)+$")


def demangle(names: Iterable[str]) -> list[str]:
    """Demangles names. One stays as it is if it is not mangled, or if no demangler here can read it."""
    # Older binutils cannot read all that clang 18 and later write, as for a function among a template's arguments.
    return _demangled_by(["llvm-cxxfilt"], _demangled_by(["c++filt", "--no-recurse-limit"], list(names)))


def _demangled_by(command: list[str], mangled: list[str]) -> list[str]:
    if not any(name.startswith("_Z") for name in mangled):
        return mangled
    text = "\n".join(name.replace("\n", " ") for name in mangled)
    for code, (stand_in, _, _) in _STAND_INS.items():
        text = text.replace(code, stand_in)
    try:
        text = process.run(command, input=text + "\n").check("demangle").stdout
    except UsageError:
        return mangled
    for _, shown, real in _STAND_INS.values():
        text = text.replace(shown, real)
    plain = text.split("\n")
    return [old if new.startswith("_Z") else new for old, new in zip(mangled, plain, strict=False)]


def signature(demangled: str) -> str:
    """A name without its return type and its parameters: `ns::gemm<half, 4>`.

    It is read from the end. A return type may hold an expression, whose `<` and `>` do not pair up.
    """
    name = _CLONE.sub("", demangled.replace("(anonymous namespace)::", "")).strip()
    end, brackets, angles = len(name), 0, 0
    for position in reversed(range(len(name))):
        character = name[position]
        brackets += (character in ")]}") - (character in "([{")
        if brackets:
            continue
        angles += (character == ">") - (character == "<")
        if character == "(" and end == len(name) and name.endswith(")"):
            end = position
        elif character == " " and not angles and position < end - 1:
            return name[position + 1 : end].lstrip("*&")
    return name[:end].removeprefix("void ")


def keys(symbols: Iterable[str]) -> list[str]:
    """Each instance's name without parameters and spaces, which is the same whoever has demangled it."""
    return [signature(name).replace(" ", "") for name in demangle(symbols)]


def family(name: str) -> str:
    """The name that all instances of a template share: `ns::gemm`. It can be told from a mangled name too."""
    if name.startswith("_Z"):
        return "::".join(_leading_parts(name)) or name
    plain, replaced = signature(name), 1
    while replaced:
        plain, replaced = _INNERMOST.subn("", plain)
    return plain


def _leading_parts(mangled: str) -> list[str]:
    is_nested = mangled.startswith("_ZN")
    parts, position = list[str](), 2 + is_nested
    while (length := _PART.match(mangled, position)) and (is_nested or not parts):
        position = length.end() + int(length[1])
        parts.append(mangled[length.end() : position])
    return [part for part in parts if not part.startswith("_GLOBAL__N")]

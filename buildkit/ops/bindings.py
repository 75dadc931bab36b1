"""Finds in a target's sources which operators it registers, and which files hold their code."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_LIBRARY = re.compile(
    r"\b(?:(?:STABLE_)?TORCH_LIBRARY\w*|PYBIND11_MODULE)\s*\(\s*(?:CONCAT\s*\(\s*(\w+)\s*,\s*(\w+)\s*\)|(\w+))"
)
# The operator's name, the rest of its schema, and then the other arguments.
_REGISTRATION = re.compile(r'\.(?:def|impl)\s*\(\s*"\s*(?:\w+::)?([\w.]+)[^"]*"(?:\s*"[^"]*")*([^;"]*)')
_FUNCTION = re.compile(r"(\w+)(?:<[^<>]*>)?[\s),]*$")
_DEFINITION = re.compile(r"\b(\w+)\s*\((?:[^(){};]|\([^(){};]*\))*\)\s*(?:noexcept\s*)?\{")
_OWN_NAME = re.compile(r"#\s*define\s+TORCH_EXTENSION_NAME\s+(\w+)")


class Binding(NamedTuple):
    """An operator, the source files that register it, and those that hold its code, if any does."""

    name: str
    registered_in: list[str]
    defined_in: list[str]


class Unit(NamedTuple):
    """A source file; and if it compiled, its object file and the symbols defined there, as `nm` lists them."""

    text: str
    object: bytes | None = None
    symbols: str = ""


def find(target: str, units: Mapping[str, Unit]) -> list[Binding]:
    code = {path: _COMMENT_OR_STRING.sub(lambda m: m[1] or " ", unit.text) for path, unit in units.items()}
    written = {path: set(_DEFINITION.findall(text)) for path, text in code.items()}

    def defines(path: str, function: str) -> bool:
        # Symbols show what the text hides: a function in a header, or one made by a macro.
        symbols = units[path].symbols
        return (
            function in written[path]
            or f"{len(function)}{function}" in symbols
            or f" {function}\n" in symbols
        )

    found: dict[str, Binding] = {}
    for path, text in code.items():
        built = units[path].object
        for name, arguments in _registrations(target, text):
            if built is not None and name.partition("::")[2].encode() not in built:
                continue  # An `#if` took it out.
            binding = found.setdefault(name, Binding(name, [], []))
            function = _FUNCTION.search(arguments)
            if "[" in arguments or (function and function[1] in written[path]):
                homes = [path]  # A lambda, or a function that hides any of its name in other files.
            else:
                homes = [other for other in units if function and defines(other, function[1])]
                homes = [home for home in homes if function and function[1] in written[home]] or homes[:1]
            binding.registered_in[:] = dict.fromkeys([*binding.registered_in, path])
            binding.defined_in[:] = dict.fromkeys([*binding.defined_in, *homes])
    # If the registering file did not compile, only having code shows that an operator is for this platform.
    return [b for b in found.values() if b.defined_in or units[b.registered_in[0]].object is not None]


def _registrations(target: str, text: str) -> Iterator[tuple[str, str]]:
    own = _OWN_NAME.search(text)
    libraries = list(_LIBRARY.finditer(text))
    for library, following in zip(libraries, [*libraries[1:], None], strict=False):
        namespace = "".join(library.groups("")).replace("TORCH_EXTENSION_NAME", own[1] if own else target)
        for name, rest in _REGISTRATION.findall(
            text, library.end(), following.start() if following else len(text)
        ):
            yield f"{namespace}::{name}", rest

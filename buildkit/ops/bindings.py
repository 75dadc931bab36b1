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
    """`registered_in` and `defined_in` are source files. Code in a header has no `defined_in`."""

    name: str
    registered_in: list[str]
    defined_in: list[str]


def find(target: str, sources: Mapping[str, str]) -> list[Binding]:
    """`sources` maps each of the target's files to its text."""
    code = {path: _COMMENT_OR_STRING.sub(lambda m: m[1] or " ", text) for path, text in sources.items()}
    homes: dict[str, list[str]] = {}
    for path, text in code.items():
        for function in set(_DEFINITION.findall(text)):
            homes.setdefault(function, []).append(path)
    found: dict[str, Binding] = {}
    for path, text in code.items():
        for name, function in _registrations(target, text):
            binding = found.setdefault(name, Binding(name, [], []))
            if path not in binding.registered_in:
                binding.registered_in.append(path)
            # A function of that name beside the registration hides those in other files.
            places = [path] if path in homes.get(function, []) else homes.get(function, [])
            binding.defined_in.extend(place for place in places if place not in binding.defined_in)
    return list(found.values())


def _registrations(target: str, text: str) -> Iterator[tuple[str, str]]:
    own = _OWN_NAME.search(text)
    libraries = list(_LIBRARY.finditer(text))
    for library, following in zip(libraries, [*libraries[1:], None], strict=False):
        namespace = "".join(library.groups("")).replace("TORCH_EXTENSION_NAME", own[1] if own else target)
        for name, rest in _REGISTRATION.findall(
            text, library.end(), following.start() if following else len(text)
        ):
            function = _FUNCTION.search(rest)
            yield f"{namespace}::{name}", function[1] if function else ""

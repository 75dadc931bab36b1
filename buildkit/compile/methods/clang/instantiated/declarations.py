"""Reads clang's `-ast-dump` as a tree of declarations. What lies in a function's body is left out."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from buildkit.compile.methods.api import Declined

MARK = re.compile(rb"Decl 0x")
START = re.compile(rb"((?:[| ] )*[|`]-)?(\w+)Decl (0x\w+)(?: parent (0x\w+))?(?: prev (0x\w+))? ")
AFTER_LOCATION = re.compile(rb".*?(?:\d|sloc>)> (?:<invalid sloc>|.*?:\d+)(?= |$)(.*)")
# As written and, if that differs, without typedefs.
TYPE = re.compile(rb" '(?:[^']*':')?([^']*)'")
LINKAGE = re.compile(rb" [\w-]+-linkage\b")
BASE = rb"\n[| ]{%d}[|`]-(?:virtual|public|protected|private) "
ARGUMENT = rb"\n[| ]{%d}[|`]-TemplateArgument "
TYPE_ARGUMENT = ARGUMENT + rb"type .*\n.*-(?:Record|Enum)Type .*\n.*-\w+ (0x\w+)"


class Declaration(NamedTuple):
    kind: bytes
    address: bytes
    parent: bytes | None  # The scope that it belongs to, if it is written in another.
    previous: bytes | None
    words: list[bytes]  # Up to its type. Of a function or a variable, the last is the name.
    type: bytes
    line: bytes
    start: int
    depth: int
    children: list["Declaration"]

    def of_kind(self, *kinds: bytes) -> list["Declaration"]:
        return [child for child in self.children if child.kind in kinds]

    def descendants(self) -> Iterator["Declaration"]:
        for child in self.children:
            yield child
            if child.kind != b"UsingShadow":  # Under that, clang shows what it names.
                yield from child.descendants()


def read(dump: bytes) -> Declaration:
    """The translation unit. Clang lists nothing that came from a precompiled header."""
    stack: list[Declaration] = []
    for mark in MARK.finditer(dump):
        start = dump.rfind(b"\n", 0, mark.start()) + 1
        found = START.match(dump, start)
        if not found or found.end(2) != mark.start():
            continue
        depth = len(found[1] or b"") // 2
        if depth > len(stack):
            continue
        del stack[depth:]
        line = dump[found.end() : dump.index(b"\n", start)]
        if not (rest := AFTER_LOCATION.match(line)):
            raise Declined("the compiler lists declarations in an unknown form")
        typed = TYPE.search(rest[1])
        words = LINKAGE.sub(b"", rest[1][: typed.start() if typed else None]).split()
        _, kind, address, parent, previous = found.groups()
        new = Declaration(
            kind, address, parent, previous, words, typed[1] if typed else b"", rest[1], start, depth, []
        )
        if stack:
            stack[-1].children.append(new)
        stack.append(new)
    if not stack or stack[0].kind != b"TranslationUnit":
        raise Declined("the compiler lists no declarations")
    return stack[0]


def type_arguments(dump: bytes, specialisation: Declaration) -> list[bytes]:
    """The addresses of the classes and enums that are its template arguments."""
    return re.findall(TYPE_ARGUMENT % (2 * specialisation.depth), lines_under(dump, specialisation))


def is_specialisation(dump: bytes, function: Declaration) -> bool:
    return bool(re.search(ARGUMENT % (2 * function.depth), lines_under(dump, function)))


def has_base(dump: bytes, record: Declaration) -> bool:
    return bool(re.search(BASE % (2 * record.depth), lines_under(dump, record)))


def lines_under(dump: bytes, declaration: Declaration) -> bytes:
    own = re.compile(rb"(?:\n[| ]{%d}[| `][ -].*)*" % (2 * declaration.depth))
    lines = own.match(dump, dump.index(b"\n", declaration.start))
    assert lines
    return lines[0]

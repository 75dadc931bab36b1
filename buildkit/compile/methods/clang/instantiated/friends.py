"""A function that a library only declares, and a template defines as its friend.

Code can test whether that has happened yet, so it matters when the libraries' templates are instantiated.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from buildkit.compile.methods.clang.instantiated.libraries import statement_before

FRIEND_DEFINITION = re.compile(rb"friend\b[^;{}()]*?\b(operator\b[^;{}()]+?|\w+)\s*\([^;{}]*\{")
AFTER_NAME = rb"\s*\(([^;{}()]*)\)(?:([\w\s]*;)|[^;{}]*\{)"
BEFORE_DECLARED_NAME = re.compile(rb"[^=(]*[\s*&]")
QUALIFIER_OR_NAME = re.compile(rb"\w+::|(?<=[\w&*>])(?:\s+|(?<!\w))\w+\s*(?=,|$)")
CLASS = re.compile(rb"\b(?:class|struct|union)\b")
TEMPLATE_PARAMETER = re.compile(rb"\w[\s.]+(\w+)\s*[,>=]")

# Whether the result's type is deduced, and whether it is a template.
Sort = tuple[bool, bool]


def defined_by_instantiating(text: bytes) -> bytes | None:
    friends: dict[tuple[bytes, ...], dict[int, Sort]] = defaultdict(dict)
    for found in FRIEND_DEFINITION.finditer(text):
        sort = _sort(statement_before(text, found.start(1)))
        if sort and any(b"template" in head for head in _enclosing_heads(text, found.start())):
            friends[tuple(re.findall(rb"\w+|\S", found[1]))][found.start(1)] = sort
    return next((b"".join(name) for name, each in friends.items() if _is_awaited(text, name, each)), None)


def _is_awaited(text: bytes, name: tuple[bytes, ...], friends: dict[int, Sort]) -> bool:
    """Whether one of the `friends`, which are known by their places, may be the only definition of a function."""
    declared, defined = set[bytes](), set[bytes]()
    for found in re.finditer(rb"\s*".join(map(re.escape, name)) + AFTER_NAME, text):
        head = statement_before(text, found.start())
        types = _types(found[1], head)
        if not found[2] and found.start() not in friends and _sort(head):
            defined.add(types)
        elif found[2] and _sort(head) in friends.values() and BEFORE_DECLARED_NAME.fullmatch(head):
            scope = next(_enclosing_heads(text, found.start()), b"")
            if b"friend" in head or not CLASS.search(scope):  # No friend can define a member.
                declared.add(types)
    return not declared <= defined


def _types(parameters: bytes, head: bytes) -> bytes:
    """Without what a declaration and its definition may spell differently."""
    variables = TEMPLATE_PARAMETER.findall(head)
    parts = re.findall(rb"\w+|\S", QUALIFIER_OR_NAME.sub(b"", parameters.replace(b"const ", b"")))
    return b"".join(b"?" if part in variables else part for part in parts)


def _sort(head: bytes) -> Sort | None:
    """None for a function whose body nothing reads while compiling."""
    words = set(re.findall(rb"\w+", head))
    if words.isdisjoint((b"constexpr", b"consteval", b"auto")):
        return None
    return b"auto" in words, b"template" in words


def _enclosing_heads(text: bytes, at: int) -> Iterator[bytes]:
    """From the inside out, up to a namespace."""
    depth = 0
    while (opening := text.rfind(b"{", 0, at)) >= 0:
        depth, at = depth + text.count(b"}", opening, at) - 1, opening
        if depth < 0:
            depth, head = 0, statement_before(text, at)
            if re.search(rb"\bnamespace\b", head):
                return
            yield head

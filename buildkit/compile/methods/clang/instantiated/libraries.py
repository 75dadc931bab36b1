"""What the libraries of an opening say, as far as that decides whether later code can reach their templates."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from buildkit.base import files

SUFFIX, MACROS_SUFFIX = ".names", ".macros"
MARKER = re.compile(rb"(?:\n#.*)+\n")
WORD = re.compile(rb"(\.|->|::)?\b([A-Za-z_]\w*)\s*([(<]|\)\s*\()?")
# The language itself looks these up by their arguments.
IMPLIED = {b"begin", b"end", b"get", b"tuple_size", b"tuple_element"}
CONVERSION = re.compile(rb"operator\s+(?:const\s+)?(\w+)\s*(?:const\s*)?&*\s*\(")
FRIEND_DEFINITION = re.compile(rb"friend\b([^;{}()]*)\b(?<!operator )(\w+)\s*\([^;{}]*\{")
READ_WHILE_COMPILING = re.compile(rb"\b(?:constexpr|consteval|auto)\b")
FOR_THEIR_OWN_CLASS = {b"swap", b"iter_swap", b"iter_move", b"begin", b"end", b"get"}
ANY_TYPE = b"*"


class Names(NamedTuple):
    words: set[bytes]
    # Unqualified, so that a template may find a later function of this name through its arguments.
    called: set[bytes]

    @property
    def convert_to_any_type(self) -> bool:
        return ANY_TYPE in self.words


def names_in(text: bytes) -> Names:
    found = set(WORD.findall(text))
    words = IMPLIED | {word for _, word, _ in found}
    called = IMPLIED | {word for scope, word, bracket in found if bracket and not scope}
    if any(_is_template(text, conversion) for conversion in CONVERSION.finditer(text)):
        words.add(ANY_TYPE)
    return Names(words, called)


def save(path: str, sets: Iterable[set[bytes]]) -> None:
    files.write(path, b"\n".join(b" ".join(each) for each in sets))


def load(path: str) -> list[set[bytes]]:
    return [set(line.split()) for line in files.read(path).split(b"\n")]


def switched_on_by_instantiating(text: bytes) -> bytes | None:
    """A function that is declared alone and defined as a friend. Code can test whether that has happened yet."""
    friends = {name for head, name in FRIEND_DEFINITION.findall(text) if READ_WHILE_COMPILING.search(head)}
    for name in friends - FOR_THEIR_OWN_CLASS:
        for found in re.finditer(rb"%s\s*\([^;{}()]*\)[\w\s]*;" % name, text):
            head = _statement_before(text, found.start())
            if READ_WHILE_COMPILING.search(head) and re.fullmatch(rb"[^=(]*[\s*&]", head):
                return bytes(name)
    return None


def _is_template(text: bytes, conversion: re.Match[bytes]) -> bool:
    head = _statement_before(text, conversion.start())
    if re.search(rb"\bexplicit\b(?!\s*\()", head) or conversion[1] == b"_PairLike":
        return False
    is_member_of_a_template = head.rstrip().endswith(b"::")
    return (
        b"template" in head
        and not is_member_of_a_template
        and bool(re.search(rb"\b%s\b" % conversion[1], head))
    )


def _statement_before(text: bytes, end: int) -> bytes:
    start = max(text.rfind(mark, 0, end) for mark in (b";", b"{", b"}"))
    return text[start + 1 : end]

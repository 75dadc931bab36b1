"""The macros that a text defines, in any branch."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

SPLICE = re.compile(rb"\\[ \t]*\r?\n")
LITERAL = rb""""(?:\\.|[^"\\\n])*"|(?<![\w.])\d[\w'.]*|'(?:\\.|[^'\\\n])*'"""
COMMENT_OR_LITERAL = re.compile(rb"//.*|/\*(?s:.*?)\*/|(%s)" % LITERAL)
DEFINITION = re.compile(rb"#[ \t]*define[ \t]+(\w+)((?:%s|//.*|/\*(?s:.*?)\*/|.)*)" % LITERAL)
BRACE = re.compile(rb"%s|[{}]|<%%|%%>" % LITERAL)
WORD = re.compile(rb"[A-Za-z_]\w*")


class Macros(NamedTuple):
    names: set[bytes]
    mentioned: set[bytes]  # In their definitions.
    closing: set[bytes]  # Those that may close a brace which they did not open.


def without_comments(text: bytes) -> bytes:
    """And with continued lines joined."""
    return COMMENT_OR_LITERAL.sub(lambda found: found[1] or b" ", SPLICE.sub(b"", text))


def definitions(texts: Iterable[bytes]) -> dict[bytes, bytes]:
    """`texts` have no continued lines."""
    found: dict[bytes, bytes] = defaultdict(bytes)
    for text in texts:
        for name, replacement in DEFINITION.findall(text):
            found[name] += without_comments(replacement) + b"\n"
    return found


def summary(defined: dict[bytes, bytes], closing: Iterable[bytes] = ()) -> Macros:
    """`closing` are such macros from elsewhere."""
    words = {name: set(WORD.findall(text)) for name, text in defined.items()}
    found = {*closing, *(name for name, text in defined.items() if any(map(_closes, text.split(b"\n"))))}
    while more := {name for name, mentioned in words.items() if not found.isdisjoint(mentioned)} - found:
        found |= more
    return Macros(set(defined), set().union(*words.values()), found)


def _closes(replacement: bytes) -> bool:
    depth = 0
    for token in BRACE.findall(replacement) if b"}" in replacement or b"%>" in replacement else ():
        depth += (token in (b"{", b"<%")) - (token in (b"}", b"%>"))
        if depth < 0:
            return True
    return False

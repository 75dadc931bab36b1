"""What the libraries of an opening say, as far as that decides whether later code can reach their templates."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from buildkit.base import files
from buildkit.compile.methods.clang.instantiated import extern_templates, macros

SUFFIX, MACROS_SUFFIX = ".names", ".macros"
MARKER = re.compile(rb"(?:\n#.*)+\n")
WORD = re.compile(rb"(\.|->|::)?\b([A-Za-z_]\w*)\s*([(<]|\)\s*\()?")
# The language itself looks these up by their arguments.
IMPLIED = {b"begin", b"end", b"get", b"tuple_size", b"tuple_element"}
# The name of the type, and the bracket that may follow it.
CONVERSION = re.compile(
    rb"operator(?:\s+(?:const|volatile|typename|template)\b|\s*\w*\s*::)*\s*\b(\w+)(?:\s*(<)|[\w\s&]*[()\[])"
)
# Where the head of a template declares it.
PARAMETER = rb"(?:>|\b(?!const\b|(?:un)?signed\b|long\b)\w+\s)\s*%s\s*[,=>]"
# As HIP's `__half` restricts it.
ONLY_NUMBERS = rb"\b[Ee]nable_if_t<(?:\w+::)*is_(?:floating_point|integral|arithmetic)<%s>(?:\{|::value)>"
ANY_TYPE = b"*"


class Names(NamedTuple):
    words: set[bytes]
    # Unqualified, so that a template may find a later function of this name through its arguments.
    called: set[bytes]
    extern_templates: set[bytes]

    def mention(self, name: bytes) -> bool:
        """An operator, or a name with an unusual character, is not among the words and always counts."""
        return name in self.words or not macros.WORD.fullmatch(name)

    def call(self, name: bytes) -> bool:
        return name in self.called or not macros.WORD.fullmatch(name)

    @property
    def convert_to_any_type(self) -> bool:
        return ANY_TYPE in self.words


def names_in(text: bytes) -> Names:
    found = set(WORD.findall(text))
    words = IMPLIED | {word for _, word, _ in found}
    called = IMPLIED | {word for scope, word, bracket in found if bracket and not scope}
    if any(_is_template(text, conversion) for conversion in CONVERSION.finditer(text)):
        words.add(ANY_TYPE)
    return Names(words, called, extern_templates.digests_in(text))


def save(path: str, sets: Iterable[set[bytes]]) -> None:
    files.write(path, b"\n".join(b" ".join(each) for each in sets))


def load(path: str) -> list[set[bytes]]:
    return [set(line.split()) for line in files.read(path).split(b"\n")]


def _is_template(text: bytes, conversion: re.Match[bytes]) -> bool:
    """Whether it converts to a parameter of its own, or to an alias that may stand for one."""
    name, has_arguments = conversion.groups()
    statement = statement_before(text, conversion.start())
    is_outside_its_class = statement.rstrip().endswith(b"::")
    if is_outside_its_class or re.search(rb"\bexplicit\b(?!\s*\()", statement) or name == b"_PairLike":
        return False
    head = _members_before(text, conversion.start())
    if b"template" not in head:
        return False
    if has_arguments:
        return bool(re.search(rb"using\s+%s\b[^;=]*=" % name, text))
    _, *after_parameter = re.split(PARAMETER % name, head)
    return bool(after_parameter) and not re.search(ONLY_NUMBERS % name, after_parameter[-1])


def _members_before(text: bytes, end: int) -> bytes:
    """Back to a semicolon or the start of the class, without what is in braces, as a template's head may have some."""
    kept, depth = bytearray(), 0
    for at in reversed(range(end)):
        byte = text[at]
        if not depth and byte in b";{":
            break
        depth += (byte in b"}") - (byte in b"{")
        if not depth:
            kept.append(byte)
    return bytes(reversed(kept))


def statement_before(text: bytes, end: int) -> bytes:
    start = max(text.rfind(mark, 0, end) for mark in (b";", b"{", b"}"))
    return text[start + 1 : end]

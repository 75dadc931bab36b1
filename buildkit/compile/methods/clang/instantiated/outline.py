"""A source without what can declare nothing for a library to find: comments, functions' bodies, and their macros.

Most edits leave it as it was, and the source need not be checked again. What is in doubt stays in it.
"""

import re
from typing import NamedTuple

from buildkit.base import digests
from buildkit.compile.methods.clang.instantiated import macros
from buildkit.compile.methods.clang.instantiated.macros import DEFINITION, LITERAL, WORD, Macros

TOKEN = re.compile(rb"^[ \t]*#[ \t]*(\w*).*|%s|[(){};]" % LITERAL, re.MULTILINE)
DIRECTIVE = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
UNDEFINITION = re.compile(rb"#[ \t]*undef[ \t]+\w+")
# With these, a reader of the text may see other tokens or branches than the compiler does.
ODD = re.compile(rb'R"|\?\?[<>=/\']|<%|%>|%:|\r(?!\n)|#[ \t]*(?:el)?if.*__(?:LINE|COUNTER)__')
AFTER_PARAMETERS = re.compile(rb"(?:\s|const\b|noexcept\b)*")
NOT_A_FUNCTION = {b"if", b"for", b"while", b"switch", b"catch", b"requires", b"noexcept", b"throw"}
NOT_A_FUNCTION |= {
    b"alignas",
    b"decltype",
    b"__attribute__",
    b"__attribute",
    b"__declspec",
    b"__typeof__",
    b"typeof",
}
# The body of such a function can give a later declaration its type.
EVALUATED = {b"auto", b"constexpr", b"consteval", b"decltype"}
LASTING = {b"_Pragma", b"include", b"include_next", b"import"}
OPENERS = {b")": b"(", b"}": b"{"}


class _Bracket(NamedTuple):
    mark: bytes
    at: int
    body_in: tuple[int, int] | None  # If it opens a function's body, the branch that it is in.


class _Condition(NamedTuple):
    at: int
    before: list[_Bracket]
    ends: list[list[object]]  # What each branch has left open.
    directives: list[bytes]

    def agrees(self) -> bool:
        ends = self.ends if b"else" in self.directives else [*self.ends, _shape(self.before)]
        return all(each == ends[0] for each in ends)


def digest(own: list[bytes], libraries: list[bytes], opening: Macros) -> str:
    """Of the project's files that come after the opening. `libraries` are the others that do."""
    code = [macros.without_comments(text) for text in own]
    others = [macros.SPLICE.sub(b"", text) for text in libraries]
    defined = macros.definitions([*code, *others])
    later = macros.summary(defined, opening.closing)
    if not opening.mentioned.isdisjoint(later.closing - opening.closing):
        return digests.of_values(*map(digests.of_bytes, own))
    outlines = [
        text if ODD.search(text) else _without_bodies(stripped, opening.names | later.names, later.closing)
        for text, stripped in zip(own, code, strict=True)
    ]
    needed = opening.mentioned | later.closing
    for text in (*outlines, *others):
        needed.update(WORD.findall(UNDEFINITION.sub(b"", DEFINITION.sub(b"", text))))
    for text in filter(ODD.search, own):
        needed.update(WORD.findall(text))
    waiting = list(needed & defined.keys())
    for name in waiting:
        found = set(WORD.findall(defined[name])) - needed
        needed |= found
        waiting += found & defined.keys()

    def if_needed(definition: re.Match[bytes]) -> bytes:
        return definition[0] if definition[1] in needed else b"#define " + definition[1]

    lines = (DEFINITION.sub(if_needed, text).split(b"\n") for text in outlines)
    return digests.of_values(
        *(digests.of_bytes(b"\n".join(filter(None, map(bytes.strip, each)))) for each in lines)
    )


def _without_bodies(text: bytes, macro_names: set[bytes], closing: set[bytes]) -> bytes:
    """Their directives stay."""
    kept, position = [], 0
    for start, end in _bodies(text, macro_names):
        if (LASTING | closing).isdisjoint(WORD.findall(text, start, end)):
            kept += [text[position:start], *DIRECTIVE.findall(text, start, end)]
            position = end
    return b"\n".join([*kept, text[position:]])


def _bodies(text: bytes, macro_names: set[bytes]) -> list[tuple[int, int]]:
    """None at all if the brackets do not pair up in the same way, whichever branch each `#if` takes."""
    brackets: list[_Bracket] = []
    conditions: list[_Condition] = []
    found, statement, parameters = [], 0, (0, 0)
    for token in TOKEN.finditer(text):
        mark, at, directive = token[0], token.start(), token[1] or b""
        branch = (conditions[-1].at, len(conditions[-1].ends)) if conditions else (-1, 0)
        if directive.startswith(b"if"):
            conditions.append(_Condition(at, brackets.copy(), [], []))
        elif directive.startswith((b"el", b"endif")):
            if not conditions:
                return []
            condition = conditions[-1]
            condition.ends.append(_shape(brackets))
            condition.directives.append(directive)
            if directive != b"endif":
                brackets = condition.before.copy()
            elif not conditions.pop().agrees():
                return []
        elif mark in (b"(", b"{"):
            is_body = mark == b"{" and not any(each.body_in for each in brackets)
            is_body = is_body and _opens_body(text, statement, parameters, at, macro_names)
            brackets.append(_Bracket(mark, at, branch if is_body else None))
        elif mark in OPENERS:
            if (
                not brackets
                or (opened := brackets.pop()).mark != OPENERS[mark]
                or opened.body_in not in (None, branch)
            ):
                return []
            parameters = (opened.at, at + 1) if mark == b")" else parameters
            found += [(opened.at + 1, at)] * bool(opened.body_in)
        if mark in (b";", b"{", b"}") and not (brackets and brackets[-1].mark == b"("):
            statement = at + 1
    return found


def _shape(brackets: list[_Bracket]) -> list[object]:
    return [each if each.body_in else each.mark for each in brackets]


def _opens_body(
    text: bytes, statement: int, parameters: tuple[int, int], at: int, macro_names: set[bytes]
) -> bool:
    """Only a function's definition has a name that is no macro, parentheses, and then a brace."""
    start, end = parameters
    if start < statement or not AFTER_PARAMETERS.fullmatch(text, end, at):
        return False
    head = DIRECTIVE.sub(b"#", text[statement:start]).strip()
    name = re.search(rb"\w*\Z", head[-200:])
    return (
        bool(name and name[0] and name[0] not in macro_names and name[0] not in NOT_A_FUNCTION)
        and not head.startswith(b",")
        and EVALUATED.isdisjoint(WORD.findall(head))
    )

"""Whether the code below an edit could tell that it has moved.

`__LINE__` shows in the preprocessed text. Two other ways do not: a builtin that gives the line of a
call, and the name of a lambda or of an unnamed type, which `__PRETTY_FUNCTION__` spells with its line.
"""

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from buildkit.base import files
from buildkit.compile.methods.clang.frontend import Pass
from buildkit.compile.methods.clang.unaffected.edits import Edit

# These nearly always use `__LINE__`, so asking the preprocessor would be a waste.
LIKELY_TO_TELL = re.compile(rb"__LINE__|CHECK|ASSERT|DISPATCH|\bassert\s*\(")
MARKER = re.compile(rb'\n# (\d+) "(.*)".*')
WITHOUT_CODE = re.compile(rb'\n(?:# \d+ ".*|[ \t]*)(?=\n)')
BUILTINS = (b"__builtin_LINE", b"__builtin_source_location")
# The one function that may have a builtin as a default argument: `source_location`'s, and that of its imitations.
WRAPPER = b"current"
WRAPPER_HEAD = re.compile(rb"\bstatic\b[\w\s:]*\s%s\s*\Z" % WRAPPER)
CALLED = re.compile(rb"[\s)]*[(<#]")
SPELLS_ITS_LINE = re.compile(
    rb"\b(?:struct|class|union|enum)\s*(?:[{:\[]|__attribute|__declspec|alignas)|#\s*pragma\s+omp"
    # A bracket that is no subscript. After a parenthesis, only what follows can tell.
    rb"|(?:[^\w\s)\[\]]|\b(?:return|throw|else|do|case|co_\w+|not|and|compl|x?or|bit(?:and|or)))\s*\[(?!\[)"
    rb"|\]\]\s*\[[^\[\]]*\]\s*[({]|\)\s*\[[^\[\]]*(?:[={(][^\[\]]*\[|\]\s*(?:[({<\w]|->|\[\[))"
)
TOKEN = re.compile(
    rb"""^#.*|R"|"(?:\\.|[^"\\\n])*"|\b\d[\w'.]*|'(?:\\.|[^'\\\n])*'|<%|%>|<=>|[!<=>]=|[(){};=]""",
    re.MULTILINE,
)
NEARBY = 4000  # Bytes, within which a statement must begin and end.


@dataclass
class _Bracket:
    mark: bytes
    at: int
    has_equals: bool = False  # Since the last semicolon.
    has_semicolon: bool = False


def are_worth_checking(edit: Edit) -> bool:
    return not LIKELY_TO_TELL.search(b"\n".join(edit.text[edit.first_moved :]))


def cannot_be_told(step: Pass, edit: Edit, text: bytes) -> bool:
    """By any means but `__LINE__`."""
    moved = WITHOUT_CODE.sub(b"", b"\n".join([b";", *_moved(step, edit, text), b""]))
    tellers = list(BUILTINS)
    for name in tellers:
        if name in moved:
            return False
        for at in _calls(text, name):
            if not (brackets := _brackets_around(text, at)):
                return False
            # In a default argument or a member's initialiser, it gives the line of whoever uses that.
            if any(each.has_equals for each in brackets):
                if name == WRAPPER or not _is_in_wrapper(text, brackets):
                    return False
                if WRAPPER not in tellers:
                    tellers.append(WRAPPER)
    return not SPELLS_ITS_LINE.search(moved)


def preprocessed(step: Pass, edit: Edit, lines: list[bytes], listed: set[str]) -> bytes:
    """With these lines in the edited file. Empty unless the files that are read are those `listed`."""
    path = step.task.new_temporary(".i")
    read = step.preprocess({edit.path: b"\n".join(lines)}, "-E", "-o", path)
    return files.read(path) if read == listed else b""


def change_nothing(step: Pass, edit: Edit, listed: set[str]) -> bool:
    """For an edit of lines that the pass does not read."""
    old, new = step.task.processes.together(
        [functools.partial(preprocessed, step, edit, lines, listed) for lines in (edit.before, edit.text)]
    )
    return bool(new) and have_same_code(old, new) and cannot_be_told(step, edit, new)


def have_same_code(old: bytes, new: bytes) -> bool:
    """Two preprocessed texts, but for blank lines and line markers."""
    start = max(old.rfind(b"\n", 0, _alike(old, new, at_end=False)), 0)
    same_at_end = _alike(old[start:], new[start:], at_end=True)
    newline = old.find(b"\n", len(old) - same_at_end)
    after = len(old) - newline - 1 if newline >= 0 else 0
    was, now = (WITHOUT_CODE.sub(b"", text[start : len(text) - after]) for text in (old, new))
    return was == now


def _alike(old: bytes, new: bytes, *, at_end: bool, block: int = 1 << 16) -> int:
    """How many bytes are the same at that side, in whole blocks."""
    size = 0
    while size + block <= min(len(old), len(new)):
        part = slice(-size - block, -size or None) if at_end else slice(size, size + block)
        if old[part] != new[part]:
            break
        size += block
    return size


def _moved(step: Pass, edit: Edit, text: bytes) -> Iterator[bytes]:
    absolute = functools.cache(lambda name: step.task.command.absolute(os.fsdecode(name)))
    # Under another name, as through a link, it is the same file.
    is_edited = functools.cache(lambda path: os.path.exists(path) and os.path.samefile(path, edit.path))
    markers = list(MARKER.finditer(text))
    for marker, end in zip(markers, [*(each.start() for each in markers[1:]), None], strict=True):
        if b"\\" in marker[2] or is_edited(absolute(marker[2])):
            above = 0 if b"\\" in marker[2] else max((edit.first_moved or 0) + 1 - int(marker[1]), 0)
            yield from text[marker.end() + 1 : end].split(b"\n")[above:]


def _calls(text: bytes, name: bytes) -> Iterator[int]:
    for found in re.finditer(rb"%s(?<!\w%s)" % (name, name), text):
        if CALLED.match(text, found.end()):
            yield found.start()


def _brackets_around(text: bytes, at: int) -> list[_Bracket]:
    """From the innermost block or class inwards. None if that cannot be told from a braced initialiser."""
    brackets = [_Bracket(b"{", -1)]
    around: list[_Bracket] = []
    for token in TOKEN.finditer(text, max(text.rfind(b"\n# ", 0, max(at - NEARBY, 0)), 0), at + NEARBY):
        mark = token[0]
        if token.start() > at and not around:
            innermost = max(index for index, each in enumerate(brackets) if each.mark == b"{")
            block, around = brackets[innermost], [_Bracket(**vars(each)) for each in brackets[innermost:]]
            # Only a semicolon shows where the statement began, if its block began out of sight.
            if block.at < 0 and not block.has_semicolon:
                break
        if around and block.has_semicolon:
            return around
        if mark in (b'R"', b"<%", b"%>"):
            break
        if mark in (b"(", b"{"):
            brackets.append(_Bracket(mark, token.start()))
        elif mark in (b")", b"}"):
            brackets = brackets[:-1] or [_Bracket(b"{", -1)]
        elif mark == b"=":
            brackets[-1].has_equals = True
        elif mark == b";":
            brackets[-1].has_equals, brackets[-1].has_semicolon = False, True
    return around if around and block.has_semicolon else []


def _is_in_wrapper(text: bytes, brackets: list[_Bracket]) -> bool:
    block, *inner = brackets
    return not block.has_equals and bool(WRAPPER_HEAD.search(text, max(inner[0].at - 200, 0), inner[0].at))

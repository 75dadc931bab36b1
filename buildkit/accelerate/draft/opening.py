"""The opening of a source: its directives up to the last library that it includes ahead of any code.

It is followed into the project's headers, but holds none of their code. So sources that open alike
share it, and no edit of a kernel changes it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from buildkit.accelerate.draft.cpp_text import BOM
from buildkit.base import files
from buildkit.shim.command import is_inside
from buildkit.shim.task import Task

_CONTINUED = rb"\\[ \t]*\r?\n"
_COMMENT = rb"//(?:" + _CONTINUED + rb"|[^\n])*|/\*(?s:.*?)\*/"
_LITERAL = rb""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
BLANK = re.compile(rb"(?:\s|" + _COMMENT + rb")*")
# One logical line. No alternative can fail after another has matched, so nothing backtracks.
DIRECTIVE = re.compile(rb"#[ \t]*(\w+)((?:%s|%s|%s|[^\n])*)\n?" % (_CONTINUED, _LITERAL, _COMMENT))
NAME = re.compile(rb'[ \t]*("[^"\n]+"|<[^>\n]+>)')
DEPTH = {b"if": 1, b"ifdef": 1, b"ifndef": 1, b"endif": -1}
DEPTH |= dict.fromkeys([b"elif", b"else", b"define", b"undef", b"include", b"error"], 0)
# In a condition, these mean something else in another file or on another line.
TIED_TO_ITS_PLACE = re.compile(rb"__has_include\w*\s*\(\s*[^<\s]|__has_include_next|__has_embed|__LINE__")
# A compiler would see lines or comments end where the patterns above do not.
ODD_LINE_END = re.compile(rb"\r(?!\n)|\*" + _CONTINUED + rb"/")
MISJUDGED = b"#error buildkit misjudged the opening of this source\n"


class Place(NamedTuple):
    path: str  # As the compiler spells it.
    line: int


class Step(NamedTuple):
    """Directives of one file, from `start` to `end`, and the text that does their work in the opening."""

    kind: Literal["library", "macros", "guard", "repeat", "late"]
    stack: tuple[Place, ...]
    start: int
    end: int
    text: bytes


class Opening(NamedTuple):
    steps: list[Step]
    contents: dict[str, bytes]

    @property
    def text(self) -> bytes:
        """A header that leaves the compiler in the state that the opening does, wherever it is put."""
        return b"".join(step.text for step in self.steps)

    def without_guards(self) -> "Opening":
        """The opening for a source that is read unchanged after it, and so must still enter the project's headers."""
        return self._replace(steps=[step for step in self.steps if step.kind not in ("guard", "repeat")])

    def origin(self, line: int) -> tuple[Place, ...]:
        """The chain of includes that leads to a line of `text`."""
        for step in self.steps:
            if line <= step.text.count(b"\n"):
                *outer, inner = step.stack
                return (*outer, inner._replace(line=inner.line + line - 1))
            line -= step.text.count(b"\n")
        raise LookupError("a message points beyond the opening")


class Remainder(NamedTuple):
    """What is left of a source after its precompiled opening: its own files, with every line where it was."""

    remapped: dict[str, str]  # A file of the project, and the one that clang is to read in its place.
    steps: list[str]  # The small headers that stand for the opening's directives.


def find(task: Task) -> Opening:
    reader = _Reader(task)
    reader.follow(task.command.source, ())
    last = max((number for number, step in enumerate(reader.steps) if step.kind == "library"), default=-1)
    return Opening(reader.steps[: last + 1], reader.contents)


def write_remainder(
    task: Task, opening: Opening, edit: Callable[[bytes], bytes], also: Iterable[str]
) -> Remainder:
    """Writes each file of the remainder, and `also` these others of the project, as `edit` changes them.

    What the opening has done is skipped the first time only, so a file may be included again.
    """
    texts: dict[str, bytes] = defaultdict(bytes)
    positions: dict[str, int] = defaultdict(int)
    steps = []
    for number, step in enumerate(opening.steps):
        if step.kind in ("repeat", "late"):
            continue
        path, done = step.stack[-1].path, b"BUILDKIT_STEP_%d" % number
        content = opening.contents[path]
        original = content[step.start : step.end].removesuffix(b"\n") + b"\n"
        steps.append(task.new_temporary())
        lines = b'#include "%s"\n' % os.fsencode(steps[-1])
        if step.kind == "guard":
            macro = re.split(rb"\W+", original)[2]
            lines = b"#if !defined(%s) || !defined(%s)\n" % (macro, done) + lines
            files.write(steps[-1], b"#define %s\n#define %s\n" % (macro, done))
        else:
            files.write(steps[-1], b"#ifdef %s\n%s#endif\n#define %s\n" % (done, original, done))
        lines += b"\n" * (original.count(b"\n") - lines.count(b"\n"))
        texts[path] += content[positions[path] : step.start] + lines
        positions[path] = step.end
    edited = {path: edit(text + opening.contents[path][positions[path] :]) for path, text in texts.items()}
    written = set(map(_identity, edited))
    edited |= {path: edit(files.read(path)) for path in also if _identity(path) not in written}
    remapped = {path: task.new_temporary() for path in edited}
    for path, text in edited.items():
        files.write(remapped[path], text)
    return Remainder(remapped, steps)


class _Reader:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.steps: list[Step] = []
        self.contents: dict[str, bytes] = {}
        # For each header met so far: what must hold for a second #include to do nothing, if anything does.
        self._repeats: dict[tuple[int, int], bytes | None] = {}

    def follow(self, path: str, outer: tuple[Place, ...]) -> bool:
        """Reads a file's directives, and returns whether the opening goes on beyond it."""
        content = self.contents[path] = files.read(path)
        identity = _identity(path)
        self._repeats[identity] = None
        if ODD_LINE_END.search(content):
            return False
        directives = list(_directives(content))
        index, guard = 0, None
        while index < len(directives):
            first = directives[index]
            stack = (*outer, Place(path, content.count(b"\n", 0, first.start()) + 1))
            count = 1
            if outer and first[1] == b"pragma" and _only_word(first[2]) == b"once":
                self._repeats[identity] = b""
            elif outer and guard is None and (macro := _guard_macro(directives[index : index + 3])):
                guard, count = (macro, index), 2
                text = b"#ifdef %s\n%s#endif\n#define %s\n" % (macro, MISJUDGED, macro)
                self.steps.append(Step("guard", stack, first.start(), directives[index + 1].end(), text))
            elif guard and first[1] == b"endif" and index == len(directives) - 1:
                if guard[1] == 0 and self._repeats[identity] is None:
                    self._repeats[identity] = b"#ifndef %s\n%s#endif\n" % (guard[0], MISJUDGED)
            elif header := project_header(self._task, first, path):
                if not self._enter(header, stack, first):
                    return False
            elif count := self._movable(directives[index:], path):
                self._move(directives[index : index + count], stack)
            else:
                return False
            index += count
        return _skip_blank(content, directives[-1].end() if directives else 0) == len(content)

    def _enter(self, header: str, stack: tuple[Place, ...], include: re.Match[bytes]) -> bool:
        if _identity(header) in self._repeats:
            condition = self._repeats[_identity(header)]
            if condition is not None:
                self.steps.append(Step("repeat", stack, *include.span(), condition))
            return condition is not None
        return ";" not in header and self.follow(header, stack)

    def _move(self, directives: list[re.Match[bytes]], stack: tuple[Place, ...]) -> None:
        start, end = directives[0].start(), directives[-1].end()
        text = directives[0].string[start:end].removesuffix(b"\n") + b"\n"
        if name := included_name(directives[0]):
            text = b"#include %s\n" % name  # A comment beside it must not make it another opening.
        kind: Literal["library", "macros"] = "library" if any(map(included_name, directives)) else "macros"
        self.steps.append(Step(kind, stack, start, end, text))

    def _movable(self, directives: list[re.Match[bytes]], path: str) -> int:
        """How many directives make up the first, or its whole conditional, if that can run elsewhere; else 0."""
        depth = 0
        for count, directive in enumerate(directives, 1):
            word, rest = directive.groups()
            if word not in DEPTH or (not depth and word in (b"elif", b"else", b"endif", b"error")):
                break
            if word in (b"if", b"elif") and TIED_TO_ITS_PLACE.search(rest):
                break
            is_library = included_name(directive) and not project_header(self._task, directive, path)
            if word == b"include" and not is_library:
                break
            depth += DEPTH[word]
            if not depth:
                return count
        return 0


def project_header(task: Task, directive: re.Match[bytes], includer: str) -> str | None:
    """The file that the directive includes, unless it is a library's."""
    spelled = included_name(directive)
    if not spelled or spelled[1:].startswith(b"/"):
        return None
    name, command, toolchain = os.fsdecode(spelled[1:-1]), task.command, task.toolchain
    beside = [os.path.dirname(includer)] if spelled.startswith(b'"') else []
    for folder in [*beside, *(toolchain.quote_folders if beside else ()), *toolchain.user_folders]:
        if os.path.isfile(path := os.path.join(folder, name)):
            is_own = folder in beside or is_inside(command.absolute(path), command.work_dir)
            return path if is_own or folder in toolchain.quote_folders else None
    return None


def _directives(content: bytes) -> Iterator[re.Match[bytes]]:
    """The directives before the first line of code."""
    position = 0
    while directive := DIRECTIVE.match(content, _skip_blank(content, position)):
        yield directive
        position = directive.end()


def _skip_blank(content: bytes, position: int) -> int:
    blank = BLANK.match(content, len(BOM) if not position and content.startswith(BOM) else position)
    return blank.end() if blank else position


def included_name(directive: re.Match[bytes]) -> bytes | None:
    """The name that an #include spells out, with its quotes or brackets."""
    name = directive[1] == b"include" and NAME.match(directive[2])
    return name[1] if name and _skip_blank(directive[2], name.end()) == len(directive[2]) else None


def _only_word(rest: bytes) -> bytes | None:
    word = re.match(rb"[ \t]+(\w+)", rest)
    return word[1] if word and _skip_blank(rest, word.end()) == len(rest) else None


def _guard_macro(directives: list[re.Match[bytes]]) -> bytes | None:
    """The macro of an #ifndef that defines it as nothing, and holds more than that."""
    words = [directive[1] for directive in directives]
    if words[:2] != [b"ifndef", b"define"] or words[2:] in ([b"endif"], [b"else"]):
        return None
    macro = _only_word(directives[0][2])
    return macro if macro == _only_word(directives[1][2]) else None


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino

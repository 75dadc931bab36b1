"""Whether an edit lies in the body of a kernel template that nothing else in the pass names.

Such a body is only parsed. That can draw a message, instantiate a class or count as the use of a
name, so both versions are parsed, up to the end of the body, and must do the same.
"""

import functools
import json
import os
import re
from typing import NamedTuple

from buildkit.base import files
from buildkit.compile.methods.clang.frontend import Pass
from buildkit.compile.methods.clang.unaffected.edits import Edit

GLOBAL = b"__attribute__((global))"
_PARENTHESES = rb"\((?:[^()]|\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\))*\)"
NAME = re.compile(rb"\bvoid\s+(?:__\w+__\s*%s\s*)*(\w+)\s*\(" % _PARENTHESES)
TEMPLATE = re.compile(rb"\s*template\s*<\s*\w")
MARKER = re.compile(rb'^# (\d+) "(.*)".*\n', re.MULTILINE)
# Braces, and all that could hide one.
TOKEN = re.compile(
    rb"""^#.*|R"|"(?:\\.|[^"\\\n])*"|\b\d[\w'.]*|'(?:\\.|[^'\\\n])*'|[{}]|<%|%>""", re.MULTILINE
)
IDENTIFIER = re.compile(rb"\b[A-Za-z_]\w*")
# What a body can hold that lasts beyond it.
LASTING = re.compile(rb"^#pragma.*|\b(?:extern|friend)\b[^;]*", re.MULTILINE)
# The parser looks one token ahead, and has to finish the function first.
STOP = b'\nstatic_assert(true, "");\n#error buildkit stops here\n'


class _Parts(NamedTuple):
    before: bytes
    body: bytes
    after: bytes
    name: bytes


def guess(edit: Edit) -> bytes | None:
    """The kernel that the edit seems to be in, going by the usual layout of a source."""
    _, found, since = edit.with_lines({}, max(edit.lines)).rpartition(b"__global__")
    name = NAME.search(since)
    return name[1] if found and name and b"\n}" not in since else None


def holds(step: Pass, edit: Edit, listed: set[str]) -> bool:
    """`listed` are the files that the pass read last time."""
    together, versions = step.task.processes.together, (edit.lines, dict[int, bytes]())
    old, new = together([functools.partial(_preprocessed, step, edit, lines, listed) for lines in versions])
    if not (old and new and (parts := _split(old, new))):
        return False
    was, now = parts
    first, last = (_line_at(step, edit, text) for text in (now.before, now.before + now.body))
    if not (
        (was.before, was.after) == (now.before, now.after)
        and 0 < first <= min(edit.lines) <= max(edit.lines) < last - 1
        and all(len(re.findall(rb"%s\b" % now.name, text)) == 1 for text in (old, new))
        and LASTING.findall(was.body) == LASTING.findall(now.body)
        and set(IDENTIFIER.findall(was.body)) <= set(IDENTIFIER.findall(now.body))
    ):
        return False
    texts = (edit.with_lines(lines, last) + STOP for lines in versions)
    expected, found = together([functools.partial(_instantiated, step, edit.path, text) for text in texts])
    return found is not None and found == expected


def _preprocessed(step: Pass, edit: Edit, lines: dict[int, bytes], listed: set[str]) -> bytes:
    path = step.task.new_temporary(".i")
    read = step.preprocess({edit.path: edit.with_lines(lines)}, "-E", "-o", path)
    return files.read(path) if read == listed else b""


def _split(old: bytes, new: bytes) -> tuple[_Parts, _Parts] | None:
    """Each around the body of the last kernel that begins before they differ."""
    at, following = -1, new.find(GLOBAL)
    while following >= 0 and old.startswith(new[max(at, 0) : following], max(at, 0)):
        at, following = following, new.find(GLOBAL, following + 1)
    if at < 0:
        return None
    start = max(new.rfind(mark, 0, at) for mark in (b";", b"{", b"}")) + 1
    was, now = _around_body(old, start), _around_body(new, start)
    return (was, now) if was and now else None


def _around_body(text: bytes, start: int) -> _Parts | None:
    """Of the function template whose declaration begins at `start`."""
    depth, opened = 0, 0
    for token in TOKEN.finditer(text, start):
        if token[0] in (b'R"', b"<%", b"%>"):
            break
        if token[0] == b"{":
            depth, opened = depth + 1, opened or token.start()
        elif token[0] == b"}" and not (depth := depth - 1):
            head = MARKER.sub(b"", text[start:opened])
            name = NAME.search(head.partition(GLOBAL)[2])
            is_whole = (
                head.count(b"(") == head.count(b")") and head.rstrip().endswith(b")") and b";" not in head
            )
            if not (name and is_whole and TEMPLATE.match(head)):
                break
            return _Parts(text[:opened], text[opened : token.end()], text[token.end() :], name[1])
    return None


def _line_at(step: Pass, edit: Edit, preprocessed: bytes) -> int:
    """The line of the edited file on which this text ends, counted from 1; 0 if it ends in another file."""
    start = preprocessed.rfind(b"\n# ") + 1
    marker = MARKER.match(preprocessed, start)
    if not marker or step.task.command.absolute(os.fsdecode(marker[2])) != edit.path:
        return 0
    return int(marker[1]) + preprocessed.count(b"\n", marker.end())


def _instantiated(step: Pass, path: str, text: bytes) -> list[str] | None:
    """None if there was any message before the stop."""
    trace = step.task.new_temporary(".json")
    tracing = [f"-ftime-trace={trace}", "-ftime-trace-granularity=0"]
    stderr = step.parse({path: text}, "-Wfatal-errors", "-fno-caret-diagnostics", *tracing)
    messages = [line for line in stderr.splitlines() if b"In file included from" not in line]
    if len(messages) != 1 or b"buildkit stops here" not in messages[0] or not os.path.exists(trace):
        return None
    events = json.loads(files.read(trace))["traceEvents"]
    return [event["args"]["detail"] for event in events if event["name"].startswith("Instantiate")]

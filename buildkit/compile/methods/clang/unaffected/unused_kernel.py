"""Whether an edit lies in the body of a kernel template that nothing else in the pass names.

Such a body is only parsed. That can draw a message, instantiate a class or count as the use of a
name, so both versions are parsed, up to the end of the body, and must do the same.
"""

import functools
import os
import re
from typing import NamedTuple

from buildkit.base import digests, files
from buildkit.compile.methods.clang.frontend import Pass
from buildkit.compile.methods.clang.unaffected import edits, moved_lines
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
NUMBER = re.compile(rb"(?<![\w.])\.?\d(?:[eEpP][+-]|[\w.])*")
INSTANTIATION = re.compile(rb'"name":"Instantiate\w+","args":\{"detail":"((?:[^"\\]|\\.)*)"')
# The parser looks one token ahead, and has to finish the function first.
STOP = b'\nstatic_assert(true, "");\n#error buildkit stops here\n'


class _Parts(NamedTuple):
    before: bytes
    body: bytes
    after: bytes
    name: bytes


def guess(edit: Edit) -> bytes | None:
    """The kernel that the edit seems to be in, going by the usual layout of a source."""
    _, found, since = b"\n".join(edit.text[: edit.changes[-1].start]).rpartition(b"__global__")
    name = NAME.search(since)
    return name[1] if found and name and b"\n}" not in since else None


def holds(step: Pass, edit: Edit, listed: set[str]) -> bool:
    """`listed` are the files that the pass read last time."""
    if not step.header() and step.choice:  # Parsing the libraries twice takes longer than compiling.
        return False
    new = moved_lines.preprocessed(step, edit, edit.text, listed)
    old = new and (
        _with_old_numbers(step, edit, new) or moved_lines.preprocessed(step, edit, edit.before, listed)
    )
    if not (old and (parts := _split(old, new))):
        return False
    was, now = parts
    first, last, last_before = (_line_at(step, edit, now.before + body) for body in (b"", now.body, was.body))
    if not (
        was.before == now.before
        and moved_lines.have_same_code(was.after, now.after)
        and 0 < first <= edit.changes[0].start <= edit.changes[-1].end < last
        and all(len(re.findall(rb"%s\b" % now.name, text)) == 1 for text in (old, new))
        and LASTING.findall(was.body) == LASTING.findall(now.body)
        and set(IDENTIFIER.findall(was.body)) <= set(IDENTIFIER.findall(now.body))
        and (edit.first_moved is None or moved_lines.cannot_be_told(step, edit, new))
    ):
        return False
    expected, found = step.task.processes.together(
        [
            functools.partial(_instantiated, step, edit.path, b"\n".join(lines) + STOP, version)
            for lines, version in ((edit.before[:last_before], was), (edit.text[:last], now))
        ]
    )
    return bool(found) and found == expected


def _with_old_numbers(step: Pass, edit: Edit, new: bytes) -> bytes | None:
    """The old text, if only numbers differ, and on lines that the preprocessor passes on as they are."""
    if edit.first_moved is not None:
        return None
    for index, _, (line,) in edit.changes:
        was, now = (b" ".join(edits.code(each).split()) for each in (line, edit.text[index]))
        if NUMBER.sub(b"0", was) != NUMBER.sub(b"0", now):
            return None
        for found in re.finditer(re.escape(now) + b"\n", new):
            before = new[: found.start()]
            if not before.rpartition(b"\n")[2].strip() and _line_at(step, edit, before) == index + 1:
                new = before + was + new[found.end() - 1 :]
                break
        else:
            return None
    return new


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


def _instantiated(step: Pass, path: str, text: bytes, version: _Parts) -> str:
    """A digest of what parsing up to the stop instantiates. Sources that read alike so far share the work."""
    task = step.task
    idle_in_source = rb'\n# \d+ "%s".*\n*(?=\n# )' % re.escape(os.fsencode(task.command.source))
    read = [text, re.sub(idle_in_source, b"", b"\n" + version.before), version.body]
    key = digests.of_values("instantiated", step.identity(), *map(digests.of_bytes, read))
    with task.processes.alone(f"parse-{key[:3]}"):
        return task.cache.remember(key, lambda: _parse(step, path, text))


def _parse(step: Pass, path: str, text: bytes) -> str:
    """Empty if there was any message before the stop, or if the trace is not understood."""
    trace = step.task.new_temporary(".json")
    tracing = [f"-ftime-trace={trace}", "-ftime-trace-granularity=0"]
    stderr = step.parse({path: text}, "-fsyntax-only", "-Wfatal-errors", "-fno-caret-diagnostics", *tracing)
    messages = [line for line in stderr.splitlines() if b"In file included from" not in line]
    if len(messages) != 1 or b"buildkit stops here" not in messages[0] or not os.path.exists(trace):
        return ""
    names = INSTANTIATION.findall(events := files.read(trace))
    return digests.of_bytes(b"\0".join(names)) if len(names) == events.count(b'"Instantiate') else ""

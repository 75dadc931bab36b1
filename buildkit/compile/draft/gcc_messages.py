"""Mends what GCC says on top of a precompiled header, which forgets `#pragma GCC diagnostic` and who included it."""

import os
import re
from collections.abc import Iterator

from buildkit.base import files
from buildkit.compile.diagnostics import COLOUR
from buildkit.compile.draft.headers import Header
from buildkit.compile.draft.opening import Opening

MESSAGE = re.compile(rb"\S.*?: (?:warning|error): ")
WITH_OPTION = re.compile(rb"(.*?):\d+:\d+: (?:warning|error): .*\[-W(?:error=)?([\w+-]+)[=\d]*\]$")
QUOTE_OR_NOTE = re.compile(rb" *[\d+]* \|( |$)|.*?: note: ")
CHAIN = b",\n                 from "


def relocated(stderr: bytes, header: Header, start: Opening) -> bytes:
    def includers(place: re.Match[bytes]) -> bytes:
        places = reversed(start.origin(int(place[1])))
        return CHAIN.join(os.fsencode(f"{path}:{line}") for path, line in places)

    colour = b"(?:%s)*" % COLOUR.pattern
    stderr = re.sub(CHAIN + colour + b"<command-line>" + colour, b"", stderr)
    return re.sub(re.escape(os.fsencode(header.path)) + rb":(\d+)", includers, stderr)


def without_silenced(stderr: bytes, header: Header) -> bytes:
    return b"".join(text for text, line in _messages(stderr) if not _is_silenced(line, header))


def _is_silenced(line: bytes, header: Header) -> bool:
    """A library switches a warning off for itself by its name, in quotes."""
    found = WITH_OPTION.match(line)
    path = os.path.abspath(os.fsdecode(found[1])) if found else ""
    return bool(found and path in header.listed and b'"-W%s"' % found[2] in files.read(path))


def _messages(stderr: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each warning or error with its context and its notes, and its own line without colours."""
    text, own, context = b"", b"", b""
    for line in stderr.splitlines(keepends=True):
        plain = COLOUR.sub(b"", line).rstrip()
        if QUOTE_OR_NOTE.match(plain):
            text, context = text + context + line, b""
        elif MESSAGE.match(plain):
            yield text, own
            text, own, context = context + line, plain, b""
        else:
            context += line
    yield text, own
    yield context, b""

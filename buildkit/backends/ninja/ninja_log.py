"""Reads `.ninja_log`, which is the proof of what Ninja ran."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_HEADER = re.compile(rb"# ninja log v(\d{1,4})\n")
_ENTRY = re.compile(rb"^(\d{1,12})\t(\d{1,12})\t(-?\d{1,20})\t([^\t\n]+)\t([0-9a-f]{1,16})\n", re.MULTILINE)
_VERSIONS = range(5, 8)


class LogEntry(NamedTuple):
    # Milliseconds from the start of the Ninja call that ran it.
    start: int
    end: int
    mtime: int
    command_hash: str


def parse(content: bytes) -> dict[str, LogEntry]:
    """The last entry for each output. Like Ninja, this passes over a line that a kill cut short."""
    header = _HEADER.match(content)
    if not header or int(header[1]) not in _VERSIONS:
        return {}
    return {
        os.fsdecode(output): LogEntry(int(start), int(end), int(mtime), command.decode())
        for start, end, mtime, output, command in _ENTRY.findall(content)
    }


def read(build: Path) -> dict[str, LogEntry]:
    path = build / ".ninja_log"
    return parse(path.read_bytes()) if path.exists() else {}


def write(build: Path, entries: dict[str, LogEntry]) -> None:
    lines = (
        f"{start}\t{end}\t{mtime}\t{output}\t{command}\n"
        for output, (start, end, mtime, command) in entries.items()
    )
    (build / ".ninja_log").write_bytes(os.fsencode(f"# ninja log v{_VERSIONS[-1]}\n{''.join(lines)}"))


def is_readable(build: Path) -> bool:
    header = _HEADER.match((build / ".ninja_log").read_bytes())
    return bool(header and int(header[1]) in _VERSIONS)


def since(before: dict[str, LogEntry], after: dict[str, LogEntry]) -> dict[str, LogEntry]:
    """What ran in between. Offsets would not do: Ninja rewrites the file now and then."""
    return {output: entry for output, entry in after.items() if before.get(output) != entry}

"""Files that only save time: quick to read, and as good as missing when damaged."""

from __future__ import annotations

import marshal
import sys
from typing import TYPE_CHECKING, Any

import xxhash

from buildkit import __version__

if TYPE_CHECKING:
    from pathlib import Path

_MAKER = xxhash.xxh64_intdigest(f"{__version__} {sys.version_info[:2]}".encode())
_SEAL_LENGTH = 16
# Later formats of marshal keep a table of every object written, which is larger than the file.
_WITHOUT_REFERENCES = 2


def read(path: Path | str, maker: int = 0) -> bytes | None:
    """A file's content, or None if it is missing, damaged or another maker's."""
    try:
        with open(path, "rb") as stream:
            seal, content = stream.read(_SEAL_LENGTH), stream.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return content if seal == xxhash.xxh3_128_digest(content, maker) else None


def write(path: Path | str, content: bytes, maker: int = 0) -> None:
    from buildkit.base import files

    files.write(path, xxhash.xxh3_128_digest(content, maker) + content)


def load(path: Path | str) -> Any:
    """What this version of buildkit and of Python saved, or None."""
    content = read(path, _MAKER)
    return marshal.loads(content) if content else None


def save(path: Path | str, value: Any) -> None:
    """Stores a value that is made of plain built-in types."""
    write(path, marshal.dumps(value, _WITHOUT_REFERENCES), _MAKER)

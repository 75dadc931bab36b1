"""Files that only save time: quick to read, and as good as missing when damaged."""

import marshal
import os
import sys
import zlib
from typing import Any

from buildkit import __version__

_MAKER = f"{__version__} {sys.version_info[:2]}".encode()
# Later formats of marshal keep a table of every object written, which is larger than the file.
_WITHOUT_REFERENCES = 2


def _seal(payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(_MAKER)).to_bytes(4, "little")


def load(path: os.PathLike[str] | str) -> Any:
    """What was saved; None if it is missing, damaged or another version's."""
    try:
        with open(path, "rb") as stream:
            seal, payload = stream.read(4), stream.read()
    except FileNotFoundError:
        return None
    return marshal.loads(payload) if payload and seal == _seal(payload) else None


def save(path: os.PathLike[str] | str, value: Any) -> None:
    """`value` is made of plain built-in types."""
    from pathlib import Path

    from buildkit.base import files

    payload = marshal.dumps(value, _WITHOUT_REFERENCES)
    files.write(Path(path), _seal(payload) + payload)

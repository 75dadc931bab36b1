"""Content digests. They are quick, not cryptographic, but for `sha256`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import xxhash

ABSENT = "absent"
_CHUNK = 1 << 20


def of_bytes(content: bytes | str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(content))


def of_names(names: Iterable[str]) -> str:
    return of_bytes("\0".join(sorted(names)))


def of_values(*values: object) -> str:
    """One digest for values of plain built-in types."""
    return of_bytes(json.dumps(values))


def of_file(path: Path | str) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def copy(source: IO[bytes], target: IO[bytes]) -> str:
    """Copies a stream, and gives the digest of what was really copied."""
    digest = xxhash.xxh3_128()
    while chunk := source.read(_CHUNK):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


def sha256(path: Path | str) -> str:
    import hashlib  # Loading OpenSSL would slow every compile.

    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()

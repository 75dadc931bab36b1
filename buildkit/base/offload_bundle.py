"""Reads clang's uncompressed offload bundle: a table of targets, and the code of each."""

from collections.abc import Iterator
from typing import NamedTuple

from buildkit.base.elf import Malformed, fields, part

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"


class BundleEntry(NamedTuple):
    target: bytes
    offset: int
    size: int
    # Where its row of the table ends.
    row_end: int


def entries(data: memoryview) -> Iterator[BundleEntry]:
    if data[: len(MAGIC)] != MAGIC:
        raise Malformed(f"unknown bundle format, starting with {bytes(data[:8])!r}")
    cursor = len(MAGIC) + 8
    for _ in range(*fields("<Q", data, len(MAGIC))):
        offset, size, length = fields("<QQQ", data, cursor)
        cursor += 24 + length
        yield BundleEntry(bytes(part(data, cursor - length, length)), offset, size, cursor)

"""Splits fat binaries, clang's offload bundles and CUDA's containers, into one image per arch."""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from buildkit.base import offload_bundle
from buildkit.base.elf import Malformed, fields, part
from buildkit.base.units import size as readable_size

# Per bundle or image, which is one translation unit. vLLM's largest is some 20 MB per arch.
_UNPACKED_LIMIT = 1_000_000_000
_COMPRESSED = b"CCOB"
_COMPRESSED_FIELDS = {1: ("<8xI8x", 20), 2: ("<8xII8x", 24), 3: ("<8xQQ8x", 32)}
_ARCH = re.compile(rb"--+([a-z]+_?[0-9][0-9a-z]*(?:-[0-9]+)?(?:-generic)?)(?:-bc|:.*)?$")
_NOT_PADDING = re.compile(rb"[^\0]")
_CUDA_MAGIC = 0xBA55ED50
_CUDA_PREFIXES = {1: "compute", 2: "sm", 8: "lto"}
_CUDA_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_CUDA_LZ4, _CUDA_ZSTD = 0x2000, 0x8000
_CHUNK = 1 << 22


class Image(NamedTuple):
    arch: str
    data: memoryview


def offload_images(section: memoryview) -> Iterator[Image]:
    offset = 0
    while found := _NOT_PADDING.search(section, offset):
        rest = section[found.start() :]
        if rest[:4] == _COMPRESSED:
            plain, length = _unpack_bundle(rest)
            images, _ = _bundle(plain)
        else:
            images, length = _bundle(rest)
        yield from images
        offset = found.start() + length


def _bundle(data: memoryview) -> tuple[list[Image], int]:
    """The images of the plain bundle at the start of `data`, and its length."""
    images, cursor, end = [], 0, 0
    for identity, offset, size, row_end in offload_bundle.entries(data):
        cursor = row_end
        if identity.startswith(b"host-"):
            continue
        arch = _ARCH.search(identity[:200])
        if not arch or not size:
            raise Malformed(f"bundle entry {identity[:80]!r} has no known arch, or no code")
        images.append(Image(arch[1].decode(), part(data, offset, size)))
        end = max(end, offset + size)
    if not images or sum(len(image.data) for image in images) > end:
        raise Malformed("garbled: a bundle's entries are missing or overlap")
    return images, max(cursor, end)


def _unpack_bundle(data: memoryview) -> tuple[memoryview, int]:
    version, method = fields("<HH", data, 4)
    if version not in _COMPRESSED_FIELDS or method > 1:
        raise Malformed(f"unknown bundle compression: version {version}, method {method}")
    layout, header = _COMPRESSED_FIELDS[version]
    *total, size = fields(layout, data)
    # Version 1 states no length: the bundle ends where its stream does.
    stream = part(data, header, total[0] - header) if total else data[header:]
    plain, used = _unpack("zstd" if method else "zlib", stream, size)
    return plain, total[0] if total else header + used


def cuda_images(section: memoryview) -> Iterator[Image]:
    offset = 0
    while found := _NOT_PADDING.search(section, offset):
        magic, version, header, size = fields("<IHHQ", section, found.start())
        if (magic, version) != (_CUDA_MAGIC, 1) or header < 16:
            raise Malformed(f"unknown CUDA fat binary: magic {magic:#x}, version {version}")
        yield from _cuda_entries(part(section, found.start() + header, size))
        offset = found.start() + header + size


def _cuda_entries(data: memoryview) -> Iterator[Image]:
    while data:
        kind, header, size, packed_size, number, flags, plain_size = fields("<H2xIQI8xI8xQ8xQ", data)
        if kind not in _CUDA_PREFIXES or header < 64:
            raise Malformed(f"unknown CUDA fat binary entry: kind {kind}, header of {header} bytes")
        payload = part(data, header, size)
        if flags & (_CUDA_LZ4 | _CUDA_ZSTD):
            method = "zstd" if flags & _CUDA_ZSTD else "lz4"
            payload, _ = _unpack(method, part(payload, 0, packed_size), plain_size)
        suffix = "".join(letter for flag, letter in _CUDA_SUFFIXES.items() if flags & flag)
        yield Image(f"{_CUDA_PREFIXES[kind]}_{number}{suffix}", payload)
        data = data[header + size :]


def _unpack(method: str, stream: memoryview, size: int) -> tuple[memoryview, int]:
    """Exactly `size` bytes, and how much of `stream` they took."""
    if size > _UNPACKED_LIMIT:
        limit = readable_size(_UNPACKED_LIMIT)
        raise Malformed(f"a bundle unpacks to {readable_size(size)}, over the limit of {limit}")
    plain, used = {"zlib": _zlib, "zstd": _zstd, "lz4": _lz4}[method](stream, size)
    if len(plain) != size:
        raise Malformed(f"garbled: a {method} stream does not unpack to the {size} bytes that it states")
    return memoryview(plain), used


def _zlib(stream: memoryview, size: int) -> tuple[bytes, int]:
    unpacker = zlib.decompressobj()
    try:
        plain = unpacker.decompress(stream, size + 1)
    except zlib.error as error:
        raise Malformed(f"garbled zlib stream: {error}") from None
    return plain if unpacker.eof else b"", len(stream) - len(unpacker.unused_data)


def _zstd(stream: memoryview, size: int) -> tuple[bytes, int]:
    import zstandard

    plain = bytearray()
    try:
        used = _zstd_frame_length(stream, zstandard.frame_header_size(bytes(stream[:18])))
        reader = zstandard.ZstdDecompressor().stream_reader(part(stream, 0, used))
        # In chunks, so that memory follows what the stream holds and not what a header claims.
        while len(plain) <= size and (chunk := reader.read(_CHUNK)):
            plain += chunk
    except zstandard.ZstdError as error:
        raise Malformed(f"garbled zstd stream: {error}") from None
    return bytes(plain), used


def _zstd_frame_length(stream: memoryview, offset: int) -> int:
    """Where a frame ends, which zstandard's bounded reader does not tell."""
    last = False
    while not last:
        block = int.from_bytes(part(stream, offset, 3), "little")
        last, repeats_a_byte = bool(block & 1), block & 6 == 2
        offset += 3 + (1 if repeats_a_byte else block >> 3)
    checksum = 4 if stream[4] & 4 else 0
    return offset + checksum


def _lz4(stream: memoryview, size: int) -> tuple[bytes, int]:
    import lz4.block  # type: ignore[import-untyped]

    try:
        # LZ4 cannot shrink by more than 255 times.
        return lz4.block.decompress(stream, min(size, 255 * len(stream))), len(stream)
    except (lz4.block.LZ4BlockError, ValueError) as error:
        raise Malformed(f"garbled LZ4 stream: {error}") from None

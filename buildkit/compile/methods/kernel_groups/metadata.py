"""Joins the groups' notes of kernel metadata: a runtime may read only one note."""

import struct

from buildkit.compile.methods import object_files
from buildkit.compile.methods.api import Declined

NOTE = struct.Struct("<III8s")
METADATA = 32
OWNER = b"AMDGPU\0\0"
# MessagePack: a map of three keys in order, the first of which holds the array of kernels.
BEFORE_KERNELS = b"\x83\xaeamdhsa.kernels"
AFTER_KERNELS = b"\xadamdhsa.target"


def with_one_note(objects: list[bytes]) -> list[bytes]:
    """Moves all kernels' metadata into the first object."""
    notes = [object_files.section(code, ".note") for code in objects]
    counts, entries, endings = zip(*map(_read_note, notes), strict=True)
    if len(set(endings)) != 1:
        raise Declined("the groups' metadata does not agree")
    total = sum(counts)
    length = bytes([0x90 + total]) if total < 16 else b"\xdc" + total.to_bytes(2, "big")
    body = BEFORE_KERNELS + length + b"".join(entries) + endings[0]
    merged = NOTE.pack(len(b"AMDGPU\0"), len(body), METADATA, OWNER) + body + bytes(-len(body) % 4)
    contents = [merged] + [b""] * (len(objects) - 1)
    return [object_files.replace(code, ".note", note) for code, note in zip(objects, contents, strict=True)]


def _read_note(note: bytes) -> tuple[int, bytes, bytes]:
    """The number of kernels, their entries, and what follows them."""
    _, size, kind, owner = NOTE.unpack_from(note)
    body = note[NOTE.size : NOTE.size + size]
    known = (kind, owner) == (METADATA, OWNER) and len(note) - NOTE.size - size < 4
    if not (known and body.startswith(BEFORE_KERNELS) and AFTER_KERNELS in body):
        raise Declined("the device code has metadata beyond its kernels', as buffered printf does")
    array, ending = body[len(BEFORE_KERNELS) : body.rindex(AFTER_KERNELS)], body[body.rindex(AFTER_KERNELS) :]
    if array[0] == 0xDC:
        return int.from_bytes(array[1:3], "big"), array[3:], ending
    return array[0] - 0x90, array[1:], ending

"""The device code in a library: its archs and its kernels, or why it cannot be read."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from buildkit.base import digests, elf
from buildkit.base.elf import Elf, Malformed
from buildkit.binary import codeobject, cubin, fatbin
from buildkit.binary.pieces import Definition, without_unit_id
from buildkit.model.kernel import Kernel
from buildkit.shim import version
from buildkit.shim.cache import Cache

_READERS = {
    ".hip_fatbin": fatbin.offload_images,
    ".mc_fatbin": fatbin.offload_images,
    ".nv_fatbin": fatbin.cuda_images,
}
# By its first bytes, the section in which a bare fat binary would lie.
_BARE = {b"__CL": ".hip_fatbin", b"CCOB": ".hip_fatbin", b"\x50\xed\x55\xba": ".nv_fatbin"}
_CUDA_MACHINE = 190
_PTX_NOTES = re.compile(r"//.*|^\s*\.(file|loc)\b.*", re.MULTILINE)


class Extra(NamedTuple):
    """Device code that is no kernel, with the hash of each copy that one image holds of it."""

    arch: str
    kind: str
    name: str
    copies: tuple[str, ...]


_Contents = tuple[list[Kernel], list[Extra]]


class DeviceCode(NamedTuple):
    """A library's device code. If `unreadable`, the rest is empty: some archs would pass for all."""

    archs: tuple[str, ...] = ()
    unreadable: str | None = None
    kernels: tuple[Kernel, ...] = ()
    extras: tuple[Extra, ...] = ()


def is_device_section(name: str) -> bool:
    return name.endswith("fatbin")


def read(path: Path, cache: Cache | None = None) -> DeviceCode:
    """A library's device code. With a `cache`, only the images that an edit has changed are read."""
    if not cache:
        return _read_file(path, None)
    # Each rebuild holds its library against that of the one before.
    key = digests.of_values("device code", _reader(), digests.of_file(path))
    if entry := cache.get("facts", key):
        return msgspec.msgpack.decode(entry, type=DeviceCode)
    code = _read_file(path, cache)
    cache.put("facts", key, msgspec.msgpack.encode(code))
    return code


def _sections_of(path: Path) -> list[tuple[str, memoryview]]:
    """The device sections of a library or an object. A bare fat binary counts as one."""
    with open(path, "rb") as stream:
        if bare := _BARE.get(stream.read(4)):
            return [(bare, memoryview(path.read_bytes()))]
    library = elf.load(path)
    return [(each.name, library.content(each)) for each in library.sections if is_device_section(each.name)]


def _read_file(path: Path, cache: Cache | None) -> DeviceCode:
    try:
        sections = _sections_of(path)
    except Malformed as error:
        return DeviceCode(unreadable=error.message)
    archs: set[str] = set()
    kernels: list[Kernel] = []
    extras: list[Extra] = []
    # Relocatable CUDA code stays in a section of its own beside the linked code that runs.
    for name, content in [section for section in sections if section[0] != "__nv_relfatbin"] or sections:
        if name not in _READERS:
            return DeviceCode(unreadable=f"{name}: the format is not known")
        try:
            for image in _READERS[name](content):
                archs.add(image.arch)
                found, others = _remembered(image, cache) if cache else _contents(image)
                kernels += found
                extras += others
        except Malformed as error:
            return DeviceCode(unreadable=f"{name}: {error.message}")
    if sections and not archs:
        return DeviceCode(unreadable=f"{sections[0][0]}: it holds no code")
    kernels.sort(key=lambda kernel: (kernel.arch, kernel.name, kernel.code))
    return DeviceCode(tuple(sorted(archs)), None, tuple(kernels), tuple(sorted(extras)))


def images(path: Path) -> list[fatbin.Image]:
    known = ((name, content) for name, content in _sections_of(path) if name in _READERS)
    return [image for name, content in known for image in _READERS[name](content)]


def _remembered(image: fatbin.Image, cache: Cache) -> _Contents:
    key = digests.of_values("kernels", _reader(), image.arch, xxhash.xxh3_128_hexdigest(image.data))
    known = cache.remember(key, lambda: msgspec.to_builtins(_contents(image)))
    return msgspec.convert(known, tuple[list[Kernel], list[Extra]])


@functools.cache
def _reader() -> list[str]:
    return [digests.of_file(path) for path in version.sources("binary")]


def _contents(image: fatbin.Image) -> _Contents:
    kernels, definitions = read_image(image)
    copies: dict[tuple[str, str], list[str]] = {}
    for kind, name, code in definitions:
        copies.setdefault((kind, name), []).append(code)
    return kernels, [Extra(image.arch, *key, tuple(sorted(codes))) for key, codes in copies.items()]


def read_image(image: fatbin.Image) -> tuple[list[Kernel], list[Definition]]:
    if image.arch.startswith("compute_"):
        text = _PTX_NOTES.sub("", bytes(image.data).rstrip(b"\0").decode(errors="replace"))
        return [], [Definition("image", "PTX", xxhash.xxh3_64_hexdigest(without_unit_id(text).encode()))]
    if bytes(image.data[:2]) == b"BC" or image.arch.startswith("lto_"):
        return [], [Definition("unread", "bitcode", xxhash.xxh3_64_hexdigest(image.data))]
    code = Elf(image.data)
    return (cubin.read if code.machine == _CUDA_MACHINE else codeobject.read)(image.arch, code)

"""The file that `export` writes and `use` reads: a zip of a manifest, the build's files and its patch."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from buildkit.base import digests, documents, files, units
from buildkit.base.errors import Failure, UsageError
from buildkit.model.project import Surroundings
from buildkit.model.record import Record
from buildkit.model.replay import Recording, Replay

SUFFIX = ".buildkit"
_MOST_BYTES, _MOST_TEXT_BYTES = 8 * 10**9, 64 * 10**6
_MANIFEST, _PATCH = "manifest.json", "source.patch"


class Manifest(Struct, frozen=True):
    record: Record
    made_for: Surroundings
    # The identities of its accelerated objects that a plain compile has confirmed.
    confirmed: list[str]
    names: list[str] = []
    # Its latest verdict, and the recordings that go with it.
    replay: Replay | None = None
    recordings: dict[str, Recording] = {}


def write(path: Path, manifest: Manifest, stored: Mapping[str, Path], patch: bytes | None, mode: int) -> None:
    """Writes an export. `stored` are the files of the build and of its recordings, by their SHA-256."""
    with (
        files.replacing(path, durable=True, mode=mode) as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(_MANIFEST, documents.encode(manifest))
        for sha256, file in stored.items():
            archive.write(file, f"objects/{sha256}")
        if patch is not None:
            archive.writestr(_PATCH, patch)


class Archive:
    """An opened export. No name in it is used as a path, and no entry is read past the size that it should have."""

    def __init__(self, path: Path, entries: zipfile.ZipFile) -> None:
        self.path, self._entries = path, entries

    def manifest(self) -> Manifest:
        found = documents.decode(self._text(_MANIFEST), Manifest, self.path)
        sizes = [file.size for file in found.record.installs().values() if file]
        sizes += (recording.size for recording in found.recordings.values())
        if sum(map(abs, sizes)) > _MOST_BYTES:
            limit = units.size(_MOST_BYTES)
            message = f"{self.path} holds {units.size(sum(sizes))}, and the limit is {limit}"
            raise UsageError("limit", message, "Export a build with fewer archs, or without debug info.")
        return found

    def patch(self) -> bytes | None:
        return self._text(_PATCH) if _PATCH in self._entries.namelist() else None

    def extract(self, sha256: str, size: int, target: Path) -> str:
        """Copies one file to `target` and checks it. Returns its quick digest."""
        name = f"objects/{sha256}"
        if self._entries.getinfo(name).file_size != size:
            raise documents.Damaged(self.path)
        with self._entries.open(name) as source, open(target, "wb") as stream:
            digest = digests.copy(source, stream)
        if digests.sha256(target) != sha256:
            raise documents.Damaged(self.path)
        return digest

    def _text(self, name: str) -> bytes:
        if self._entries.getinfo(name).file_size > _MOST_TEXT_BYTES:
            message = f"{name} in {self.path} is over the limit of {units.size(_MOST_TEXT_BYTES)}"
            raise UsageError("limit", message, "Export the build again.")
        with self._entries.open(name) as stream:
            return stream.read(_MOST_TEXT_BYTES)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Archive]:
    """Opens an export. The block should only read it: any error that a zip can give is put down to the file."""
    try:
        with zipfile.ZipFile(path) as entries:
            yield Archive(path, entries)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, documents.Damaged):
        is_wheel = path.suffix == ".whl"
        hint = "Install it with pip." if is_wheel else "Copy it again, or export the build again."
        message = f"{path} is damaged, or is no file that `buildkit export` wrote"
        raise Failure("damaged", message, hint) from None

"""JSON files that hold users' data: each carries its format's version and a checksum."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from buildkit.base import digests, files
from buildkit.base.errors import Failure, UsageError

FORMAT = 1

Shape = TypeVar("Shape")


class Damaged(Failure):
    def __init__(self, path: Path) -> None:
        hint = "Run `buildkit rebuild`, which repairs what it can."
        super().__init__("damaged", f"{path} is damaged", hint)
        self.path = path


def encode(value: msgspec.Struct) -> bytes:
    fields = msgspec.to_builtins(value)
    document = {"format": FORMAT, "checksum": _checksum(fields), **fields}
    try:
        return msgspec.json.format(msgspec.json.encode(document), indent=1)
    except UnicodeEncodeError:
        # A file's name need not be UTF-8, and only this encoder can spell such a one.
        return json.dumps(document, indent=1).encode()


def save(path: Path, value: msgspec.Struct) -> None:
    files.write(path, encode(value), durable=True)


def load(path: Path, shape: type[Shape]) -> Shape | None:
    """Reads a document; None if there is no such file."""
    try:
        return decode(path.read_bytes(), shape, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def load_if_intact(path: Path, shape: type[Shape]) -> Shape | None:
    """Reads a document that can be done without; None if it is missing or damaged."""
    try:
        return load(path, shape)
    except Damaged:
        return None


def decode(content: bytes, shape: type[Shape], path: Path) -> Shape:
    """Checks and parses a document's bytes. Its errors name `path`."""
    try:
        fields = json.loads(content)
        if not isinstance(fields, dict):
            raise Damaged(path)
        version, checksum = fields.pop("format", None), fields.pop("checksum", None)
        if isinstance(version, int) and version > FORMAT:
            message = f"{path} has format {version}, and this buildkit reads up to {FORMAT}"
            raise UsageError("newer-format", message, "Upgrade buildkit. Nothing was changed.")
        if version != FORMAT or checksum != _checksum(fields):
            raise Damaged(path)
        return msgspec.convert(fields, shape)
    except (ValueError, msgspec.ValidationError):
        raise Damaged(path) from None


def set_aside(path: Path) -> None:
    """Keeps a damaged file for its owner to look at, out of the way of the next run."""
    path.replace(path.with_name(f"{path.name}.damaged"))


def _checksum(fields: dict[str, Any]) -> str:
    try:
        return digests.of_bytes(msgspec.json.encode(fields, order="sorted"))
    except UnicodeEncodeError:
        return digests.of_bytes(json.dumps(fields, sort_keys=True))

"""JSON files that hold users' data: each carries its format's version and a checksum."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from buildkit.base import digests, files
from buildkit.base.errors import Failure, UsageError

FORMAT = 1

Shape = TypeVar("Shape")


class Damaged(Failure):
    def __init__(self, path: Path) -> None:
        super().__init__(
            "damaged", f"{path} is damaged", "Run `buildkit rebuild`, which repairs what it can."
        )
        self.path = path


def encode(value: msgspec.Struct) -> bytes:
    fields = msgspec.to_builtins(value)
    return msgspec.json.format(
        msgspec.json.encode({"format": FORMAT, "checksum": _checksum(fields), **fields}), indent=1
    )


def save(path: Path, value: msgspec.Struct) -> None:
    files.write(path, encode(value), durable=True)


def load(path: Path, shape: type[Shape]) -> Shape | None:
    """None if there is no such file."""
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        version, checksum = fields.pop("format", None), fields.pop("checksum", None)
        if isinstance(version, int) and version > FORMAT:
            message = f"{path} has format {version}, and this buildkit reads up to {FORMAT}"
            raise UsageError("newer-format", message, "Upgrade buildkit. Nothing was changed.")
        if version != FORMAT or checksum != _checksum(fields):
            raise Damaged(path)
        return msgspec.convert(fields, shape)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Damaged(path) from None


def set_aside(path: Path) -> None:
    """Keeps a damaged file for its owner to look at, out of the way of the next run."""
    path.replace(path.with_name(f"{path.name}.damaged"))


def _checksum(fields: dict[str, Any]) -> str:
    return digests.of_bytes(msgspec.json.encode(fields, order="sorted"))

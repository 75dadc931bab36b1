"""Reading the files that users hand to the checklist, with errors that name the key."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from buildkit.base.errors import UsageError, suggest

T = TypeVar("T")


def read_json(path: Path, kind: str) -> Any:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(kind, f"{path}: {error}", "It must be JSON, saved as UTF-8.") from None


def convert(value: Any, type_: type[T], where: str, kind: str, hint: str = "See docs/operators.md.") -> T:
    try:
        return msgspec.convert(value, type_)
    except msgspec.ValidationError as error:
        if unknown := re.search(r"unknown field `([^`]*)`", str(error)):
            hint = suggest(unknown[1], _keys(msgspec.inspect.type_info(type_)))
        raise UsageError(kind, f"{where}: {str(error).replace('$.', '')}", hint) from None


def _keys(info: msgspec.inspect.Type) -> set[str]:
    if isinstance(info, msgspec.inspect.UnionType):
        return {key for member in info.types for key in _keys(member)}
    if isinstance(info, msgspec.inspect.StructType):
        return {key for field in info.fields for key in {field.name, *_keys(field.type)}}
    return set()

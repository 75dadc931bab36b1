"""Reads the user's TOML and JSON into structs, with errors that name the key."""

import json
import re
import sys
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from buildkit.base.errors import UsageError, suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Shape = TypeVar("Shape", bound=msgspec.Struct)
T = TypeVar("T")
Table = dict[str, Any]
_LARGEST_FILE = 1 << 20


def read_toml(path: Path, kind: str = "config") -> Table:
    """Parses a TOML file. `kind` is the kind of the errors."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise UsageError(kind, f"{path} is over 1 MB, so it is no settings file", "Check the path.")
        text = path.read_text("utf-8-sig")
        return tomllib.loads(text)
    except (FileNotFoundError, IsADirectoryError):
        raise UsageError(kind, f"there is no file {path}", "Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(kind, f"{path} is not UTF-8 text", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'It must be TOML. Text goes in straight quotes, as in arch = "gfx936"; true and false are in lower case.'
        # Escaped, as the cause is often a character that looks like another.
        number = re.search(r"at line (\d+)", str(error))
        line = f": {text.split(chr(10))[int(number[1]) - 1][:100]!a}" if number else ""
        raise UsageError(kind, f"{path} is not valid TOML: {error}{line}", hint) from None


def convert_settings(table: Table, shape: type[Shape], where: object) -> Shape:
    """Converts a config or a preset. It refuses unknown keys, and takes "8" for 8, as a variable gives it."""
    _refuse_unknown_keys(table, shape, where)
    try:
        return msgspec.convert(table, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        key = re.sub(r"^\$\.|\[\.\.\.\]", "", place.strip("`"))
        message = f"{where}: {key}: {problem}" if key else f"{where}: {problem}"
        raise UsageError("config", message, _expected(shape, key)) from None


def _expected(shape: type[msgspec.Struct], key: str) -> str:
    for field in msgspec.structs.fields(shape):
        if field.name == key and (choices := msgspec.json.schema(field.type).get("enum")):
            return f"Choose from: {', '.join(choices)}."
    return "Correct that value; the manual lists what each key takes."


def _refuse_unknown_keys(table: Table, shape: type[msgspec.Struct], where: object, section: str = "") -> None:
    for key, value in table.items():
        if key not in shape.__struct_fields__:
            hint = suggest(key, shape.__struct_fields__)
            raise UsageError("config", f"{where}: unknown key '{section}{key}'", hint)
        declared = shape.__annotations__[key]
        for kind in (declared, *get_args(declared)):
            if isinstance(value, dict) and hasattr(kind, "__struct_fields__"):
                _refuse_unknown_keys(value, kind, where, f"{section}{key}.")


def read_json(path: Path, kind: str) -> Any:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(kind, f"{path}: {error}", "It must be JSON, saved as UTF-8.") from None


def convert_document(
    value: Any, type_: type[T], where: str, kind: str, hint: str = "See docs/operators.md."
) -> T:
    """Converts any other document, with exact types. Its struct says whether unknown keys are errors."""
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

"""Loads preset files, and fills in their placeholders."""

import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

import buildkit
from buildkit.base.digest_index import Digests
from buildkit.base.errors import UsageError, suggest
from buildkit.model.preset import Preset
from buildkit.project import schema
from buildkit.project.schema import Table

FOLDER = Path(buildkit.__file__).parent / "presets"
_COMMON = FOLDER / "_common.toml"
_DEEPEST_EXTENDS = 8


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[a-z]*.toml"))


def load(name: str, digests: Digests) -> Preset:
    """A built-in preset by its name, or any by its path."""
    path = _path(name, Path())
    chain = []
    for _ in range(_DEEPEST_EXTENDS):
        digests.seen.note(path)
        table = schema.read_toml(path)
        chain.append(table)
        if path.stem == "_common":
            break
        path = _path(str(table.pop("extends")), path.parent) if "extends" in table else _COMMON
    else:
        raise UsageError("config", f"the preset {name} extends itself", "Correct its `extends` key.")
    merged: Table = {}
    for table in reversed(chain):
        # A fork that lives in other folders is not what its parent's locator finds.
        if isinstance(table.get("sdk"), dict) and "folders" in table["sdk"]:
            table["sdk"].setdefault("locator", [])
        _merge(merged, table)
    preset = schema.convert_settings(merged, Preset, _path(name, Path()))
    _check_patterns(preset, name)
    # The user's own value for a default has to reach the build.
    inputs = [*preset.environment.inputs, *preset.env_defaults]
    return replace(preset, environment=replace(preset.environment, inputs=inputs))


def fill(template: str, values: Mapping[str, str], env: Mapping[str, str], user: str = "the preset") -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[1].startswith("env_"):
            return env.get(match[1].removeprefix("env_"), "")
        if match[1] not in values:
            raise UsageError("config", f"{user} uses {match[0]}, which is unknown", suggest(match[1], values))
        return values[match[1]]

    # An unset variable at the end of a search path would leave an empty entry, which means ".".
    return re.sub(r"(?<!\$)\{(\w+)\}", replacement, template).strip(" :")


def _path(name: str, base: Path) -> Path:
    if "/" in name or name.endswith(".toml"):
        return base / name
    if name.lower() not in names():
        raise UsageError("config", f"there is no preset '{name}'", suggest(name, names()))
    return FOLDER / f"{name.lower()}.toml"


def _merge(base: Table, table: Table, section: str = "") -> None:
    for key, value in table.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value, key)
        elif section == "environment" and isinstance(value, list):
            base[key] = base.get(key, []) + value
        else:
            base[key] = value


def _check_patterns(preset: Preset, name: str) -> None:
    patterns = [preset.torch or ""]
    if arch := preset.arch:
        patterns += [arch.pattern, arch.flag, arch.listed]
        patterns += [pattern for pattern, _ in (*arch.spellings, *arch.shorthands, *arch.forms.values())]
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            message = f"{name}: '{pattern}' is no regular expression: {error}"
            raise UsageError("config", message, "Correct it.") from None

"""Finds the checkout, and merges flags, BUILDKIT_* variables and buildkit.toml into a `Config`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.base import secrets
from buildkit.base.errors import UsageError
from buildkit.model.config import Config, Value
from buildkit.project import schema
from buildkit.project.schema import Table

FILE_NAME = "buildkit.toml"
FROM_ENVIRONMENT = (
    *("preset", "arch", "sdk_root", "python", "package", "targets", "baseline"),
    *("work_dir", "state_dir", "accelerate", "jobs", "cache.remote"),
)
_PATHS = ("sdk_root", "work_dir", "state_dir", "service.directory", "results.reference")
# These take a name or a path.
_NAMES_OR_PATHS = ("preset", "python", "cache.remote")
_WORD_LISTS = ("arch", "targets", "pass_env")


class Located(NamedTuple):
    checkout: Path
    file: Path | None
    config: Config
    # Every path whose presence or content led here.
    consulted: list[Path]


def variable_for(key: str) -> str:
    return f"BUILDKIT_{key.upper().replace('.', '_')}"


def load(config_file: Path | None, flags: Mapping[str, object]) -> Located:
    here = Path.cwd()
    checkout, consulted = find_checkout(here)
    file = here / config_file.expanduser() if config_file else checkout / FILE_NAME
    consulted.append(file)
    found = bool(config_file) or file.exists()
    table = _tidy(schema.read_toml(file), file.parent, file) if found else {}
    schema.convert(table, Config, file)

    overrides = [(variable_for(key), key, os.environ.get(variable_for(key))) for key in FROM_ENVIRONMENT]
    for origin, key, value in [*overrides, *((f"--{key}", key, value) for key, value in flags.items())]:
        if value not in (None, ""):
            section, _, name = key.rpartition(".")
            override = _tidy({section: {name: value}} if section else {name: value}, here, origin)
            schema.convert(override, Config, origin)
            table.update(override)
    config = schema.convert(table, Config, file)
    if config.jobs is not None and config.jobs < 1:
        raise UsageError("config", f"jobs is {config.jobs}", "Give 1 or more, or leave it out.")
    secrets.learn({name: as_text(value) for name, value in {**config.env, **config.cmake}.items()})
    return Located(checkout, file if found else None, config, consulted)


def as_text(value: Value | list[str], *, true: str = "ON", false: str = "OFF") -> str:
    if isinstance(value, bool):
        return true if value else false
    return ";".join(value) if isinstance(value, list) else str(value)


def words(text: str) -> list[str]:
    return [word for word in re.split(r"[\s,;]+", text) if word]


def find_checkout(start: Path) -> tuple[Path, list[Path]]:
    """The nearest folder with a config file; else the outermost CMake project within the repository."""
    consulted: list[Path] = []
    outermost = None
    for folder in (start, *start.parents):
        config, lists, git = paths = [folder / name for name in (FILE_NAME, "CMakeLists.txt", ".git")]
        consulted += paths[:2]
        if lists.exists():
            outermost = folder
            if config.exists():
                break
        # In a submodule .git is a file, and the project may lie further up.
        if git.is_dir() or (git.exists() and "/modules/" not in git.read_text()):
            break
    if outermost is None:
        raise UsageError(
            "no-project",
            f"there is no CMakeLists.txt in {start} or above it",
            "Run buildkit in the project's checkout, or name it with -C DIR.",
        )
    return outermost, consulted


def _tidy(table: Table, base: Path, where: object) -> Table:
    """Accepts what people type: a string for a list, `~`, and paths relative to `base`."""
    for key in _WORD_LISTS:
        given = table.get(key)
        items = [given] if isinstance(given, str) else given
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            table[key] = list(dict.fromkeys(word for item in items for word in words(item)))
    if isinstance(table.get("exclude"), str):
        table["exclude"] = [table["exclude"]]
    if isinstance(table.get("accelerate"), str):
        table["accelerate"] = table["accelerate"].strip().lower()
    if isinstance(table.get("ops"), dict):
        table["ops"] = {
            name: words(ops) if isinstance(ops, str) else ops for name, ops in table["ops"].items()
        }
    for key in (*_PATHS, *_NAMES_OR_PATHS):
        section, _, name = key.rpartition(".")
        holder = table.get(section) if section else table
        if isinstance(holder, dict) and isinstance(value := holder.get(name), str):
            holder[name] = value = value.strip()
            if key in _PATHS or _looks_like_path(value):
                holder[name] = os.path.normpath(base / os.path.expanduser(value))
    _refuse_misplaced_keys(table, where)
    return table


def _looks_like_path(value: str) -> bool:
    return ("/" in value or value.endswith(".toml")) and not re.match(r"[\w+]+:/", value)


def _refuse_misplaced_keys(table: Table, where: object) -> None:
    """A key added at the end of the file lands in the last table, where it would silently do nothing."""
    for section in ("cmake", "env", "ops"):
        entries = table.get(section)
        for key in entries if isinstance(entries, dict) else ():
            if key in Config.__struct_fields__:
                message = f"{where}: '{key}' stands under [{section}], where it is not buildkit's setting"
                raise UsageError("config", message, "Move it above the first [table] line.")

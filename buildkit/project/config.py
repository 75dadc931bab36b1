"""Merges flags, BUILDKIT_* variables and buildkit.toml into a `Config`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from buildkit.base import secrets
from buildkit.base.errors import UsageError
from buildkit.model.config import Config, Filled, Value
from buildkit.project import checkout, schema
from buildkit.project.schema import Table

FILE_NAME = checkout.CONFIG_FILE
FROM_ENVIRONMENT = (
    *("preset", "arch", "sdk_root", "python", "package", "targets", "baseline"),
    *("work_dir", "state_dir", "accelerate", "jobs", "cache.remote", "cluster.ray"),
)
# These flags are no config keys. Each holds a NAME=VALUE for each time that it was given.
ASSIGNING = ("define", "set")
_PATHS = ("sdk_root", "checkout", "work_dir", "state_dir", "service.directory", "results.reference")
# These take a name or a path.
_NAMES_OR_PATHS = ("preset", "python", "cache.remote")
_WORD_LISTS = ("arch", "targets", "pass_env")


def variable_for(key: str) -> str:
    return f"BUILDKIT_{key.upper().replace('.', '_')}"


def load(given: Path | None, flags: Mapping[str, object], folder: Path) -> tuple[Config, Path, bool]:
    """The config of the project in `folder`; its file; and whether that is there."""
    here = Path.cwd()
    file = here / given.expanduser() if given else folder / FILE_NAME
    found = bool(given) or file.exists()
    table = _tidy(schema.read_toml(file), file.parent, file) if found else {}
    schema.convert_settings(table, Config, file)

    overrides: list[tuple[str, str, object]]
    overrides = [(variable_for(key), key, os.environ.get(variable_for(key))) for key in FROM_ENVIRONMENT]
    overrides += [(f"--{key}", key, value) for key, value in flags.items() if key not in ASSIGNING]
    for origin, key, value in overrides:
        if value not in (None, ""):
            section, _, name = key.rpartition(".")
            override = _tidy({section: {name: value}} if section else {name: value}, here, origin)
            schema.convert_settings(override, Config, origin)
            table.update(override)
    config = schema.convert_settings(table, Config, file)
    if config.jobs is not None and config.jobs < 1:
        raise UsageError("config", f"jobs is {config.jobs}", "Give 1 or more, or leave it out.")
    secrets.learn({name: as_text(value) for name, value in {**config.env, **config.cmake}.items()})
    return config, file, found


def assignments(flag: str, flags: Mapping[str, object]) -> dict[str, str]:
    given, found = flags.get(flag), {}
    for word in given if isinstance(given, tuple) else ():
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (name and equals) or "\n" in value or (flag == "set" and not value):
            option = "--set" if flag == "set" else "-D"
            message = f"{option} {word} is no NAME=VALUE on one line"
            raise UsageError("usage", message, f"Write {option} TILE=64.")
        found[name if flag == "set" else name.partition(":")[0]] = value
    secrets.learn(found)
    return found


def as_words(flags: Mapping[str, object]) -> list[str]:
    """The flags as they would stand on a command line."""
    lists = {name: value if isinstance(value, tuple) else (value,) for name, value in flags.items()}
    return [f"--{name}={each}" for name, values in lists.items() for each in values if each is not None]


def as_text(value: Value | list[str] | Filled, *, true: str = "ON", false: str = "OFF") -> str:
    if isinstance(value, Filled):
        return value.fill
    if isinstance(value, bool):
        return true if value else false
    return ";".join(value) if isinstance(value, list) else str(value)


def words(text: str) -> list[str]:
    return [word for word in re.split(r"[\s,;]+", text) if word]


def _tidy(table: Table, base: Path, where: object) -> Table:
    """Accepts what people type: a string for a list, `~`, and paths relative to `base`."""
    for key in _WORD_LISTS:
        given = table.get(key)
        items = [given] if isinstance(given, str) else given
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            table[key] = list(dict.fromkeys(word for item in items for word in words(item)))
    if isinstance(table.get("exclude"), str):
        table["exclude"] = [table["exclude"]]
    if isinstance(table.get("setup_args"), str):
        table["setup_args"] = table["setup_args"].split()
    for key in ("accelerate", "backend"):
        if isinstance(table.get(key), str):
            table[key] = table[key].strip().lower()
    ops, cluster = table.get("ops"), table.get("cluster")
    if isinstance(ops, dict):
        table["ops"] = {name: words(each) if isinstance(each, str) else each for name, each in ops.items()}
    for key in (*_PATHS, *_NAMES_OR_PATHS):
        section, _, name = key.rpartition(".")
        holder = table.get(section) if section else table
        if isinstance(holder, dict) and isinstance(holder.get(name), str):
            holder[name] = value = holder[name].strip()
            if key in _PATHS or _looks_like_path(value):
                holder[name] = os.path.normpath(base / os.path.expanduser(value))
    if isinstance(cluster, dict) and isinstance(cluster.get("ray"), str):
        cluster["ray"] = _ray_address(cluster["ray"].strip(), where)
    _refuse_misplaced_keys(table, where)
    return table


def _ray_address(given: str, where: object) -> str | None:
    """Checks a cluster's address, as Ray would take other words for the order to start a cluster."""
    if given.lower() in ("", "off", "auto"):
        return "auto" if given.lower() == "auto" else None
    found = re.fullmatch(r"(ray://)?(?:\[[\da-fA-F:]+\]|[\w.-]+):(\d{1,5})", given)
    if not found or int(found[2]) > 65535:
        hint = 'Give the HOST:PORT that `ray start --address` takes, such as "10.0.0.1:6379"; or "auto".'
        raise UsageError("config", f"{where}: cluster.ray: '{given}' is no address of a Ray cluster", hint)
    return given


def _looks_like_path(value: str) -> bool:
    return ("/" in value or value.endswith(".toml")) and not re.match(r"[\w+]+:/", value)


def _refuse_misplaced_keys(table: Table, where: object) -> None:
    """Refuses a key that was added at the end of the file, and so would do nothing in the last table."""
    for section in ("cmake", "env", "ops"):
        entries = table.get(section)
        for key in entries if isinstance(entries, dict) else ():
            if key in Config.__struct_fields__:
                message = f"{where}: '{key}' stands under [{section}], where it is not buildkit's setting"
                raise UsageError("config", message, "Move it above the first [table] line.")

"""Sees which values of an edited JSON file are read. A launcher opens a whole table, and uses one entry of it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

# The keys that lead to a value.
Keys = tuple[str, ...]


class Table(dict[str, Any]):
    """An object of a JSON file. It is a plain dict, except in `Tables.watching`, where it notes what is read."""

    keys_to_it: Keys
    read: set[Keys]


def _noting(name: str, *, reads_all: bool) -> Any:
    def method(table: Table, *arguments: Any) -> Any:
        table.read.update(
            (*table.keys_to_it, key) for key in (dict.keys(table) if reads_all else arguments[:1])
        )
        return getattr(dict, name)(table, *arguments)

    return method


_WATCHED_METHODS = {
    **{name: _noting(name, reads_all=False) for name in ("__getitem__", "get", "pop", "setdefault")},
    **{name: _noting(name, reads_all=True) for name in ("items", "values")},
    # With an `__iter__` of its own, Python copies or unpacks a dict through `__getitem__`.
    "__iter__": lambda table: dict.__iter__(table),
}


class Tables:
    """The edited JSON files below `root`, and what has been read of each."""

    def __init__(self, root: str) -> None:
        self._root = root
        # For each file that the json module has parsed, by its path in the wheel.
        self._read: dict[str, set[Keys]] = {}

    def read(self) -> dict[str, list[Keys]]:
        return {path: [each for each in keys if type(each[-1]) is str] for path, keys in self._read.items()}

    @contextlib.contextmanager
    def watching(self, edited: Collection[str]) -> Iterator[None]:
        """Notes what the block reads of the edited tables. Outside it nothing is slowed, as B is then timed."""
        files = {path: Path(self._root, path) for path in edited if path.endswith(".json")}
        words = {
            path: file.read_text("utf-8-sig", "replace").split()
            for path, file in files.items()
            if file.exists()
        }
        decode = json.JSONDecoder.decode

        def watched(decoder: json.JSONDecoder, text: str) -> Any:
            value = decode(decoder, text)
            paths = [path for path in words if type(value) is dict and words[path] == text.split()]
            # Of several files with this text, it is not known which was read.
            return _as_table(value, (), self._read.setdefault(paths[0], set())) if len(paths) == 1 else value

        with contextlib.ExitStack() as undo:
            if words:
                json.JSONDecoder.decode = watched  # type: ignore[method-assign, assignment]
                undo.callback(setattr, json.JSONDecoder, "decode", decode)
                for name, method in _WATCHED_METHODS.items():
                    setattr(Table, name, method)
                    undo.callback(delattr, Table, name)
            yield


def _as_table(value: Any, keys: Keys, read: set[Keys]) -> Any:
    if type(value) is not dict:
        return value
    table = Table({key: _as_table(each, (*keys, key), read) for key, each in value.items()})
    table.keys_to_it, table.read = keys, read
    return table

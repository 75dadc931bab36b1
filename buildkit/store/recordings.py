"""The recordings in `.buildkit/`. Each is a folder that only its owner can read, as it holds the program's data."""

import os
import shutil
from pathlib import Path

import msgspec

from buildkit.base import documents, files, secrets
from buildkit.base.errors import Failure, UsageError, suggest
from buildkit.model.replay import Recording
from buildkit.store.builds import Store, check_name

_FOLDER, _INDEX = "recordings", "recording.json"
DATA = "data"


def folder_of(store: Store, name: str) -> Path:
    return store.folder / _FOLDER / check_name(name, "a recording's")


def names(store: Store) -> list[str]:
    return sorted(name for name in store.listing(_FOLDER) if not name.startswith("."))


def load(store: Store, name: str) -> Recording:
    _require(store, name)
    if found := documents.load_if_intact(folder_of(store, name) / _INDEX, Recording):
        # Release 0.3.0 kept a secret that the command itself had set.
        secrets.learn_from_command(found.command)
        return msgspec.structs.replace(found, command=secrets.redact(found.command))
    raise damaged(name)


def _require(store: Store, name: str) -> None:
    known = names(store)
    if name not in known:
        hint = suggest(name, known) if known else "Make one with `buildkit record -- COMMAND`."
        raise UsageError("unknown-recording", f"there is no recording named '{name}'", hint)


def damaged(name: str) -> Failure:
    hint = f"Record it again, or remove it with `buildkit record --remove {name}`."
    return Failure("damaged", f"the recording '{name}' is damaged", hint)


def latest(store: Store) -> str | None:
    """The name of the newest recording that this user can read."""
    indexes = (folder_of(store, name) / _INDEX for name in names(store))
    readable = [path for path in indexes if os.access(path, os.R_OK)]
    return max(readable, key=os.path.getmtime).parent.name if readable else None


def save(store: Store, name: str, recording: Recording, data: Path) -> Path:
    """Stores a recording, moving the folder `data` in. One of that name is replaced only once this is whole."""
    folder = folder_of(store, name)
    coming, going = (folder.with_name(f".{name}.{state}") for state in ("coming", "going"))
    for leftover in (coming, going):
        files.remove_tree(leftover)
    coming.mkdir(mode=0o700, parents=True)
    try:
        shutil.move(data, coming / DATA)
        documents.save(coming / _INDEX, recording)
    except BaseException:
        files.remove_tree(coming)
        raise
    if folder.exists():
        folder.rename(going)
    coming.rename(folder)
    files.remove_tree(going)
    return folder


def leftovers(store: Store) -> list[Path]:
    """What a killed `save` has left. A recording that it had moved aside, and not replaced, is put back."""
    for going in (store.folder / _FOLDER).glob(".*.going"):
        folder = going.with_name(going.stem[1:])
        if not folder.exists():
            going.rename(folder)
    return sorted((store.folder / _FOLDER).glob(".*"))


def remove(store: Store, name: str) -> None:
    _require(store, name)
    files.remove_tree(folder_of(store, name))

"""Which names match a pattern: what a glob, an `if(EXISTS)` or a `find_path` would see now."""

import fnmatch
import functools
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from buildkit.base import stats
from buildkit.base.digest_index import Digests
from buildkit.model.snapshot import Snapshot

_ESCAPED = re.compile(r"\[([*?\[])\]")


def folders_of(paths: Iterable[str]) -> dict[str, set[str]]:
    """The names in each folder. Folders end in a slash, as keys and as names, but for the top one."""
    folders: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        while path:
            cut = path.rfind("/", 0, -1) + 1
            path, name = path[:cut], path[cut:]
            met = path in folders
            folders[path].add(name)
            if met:
                break
    return dict(folders)


class Disk:
    """Matches patterns on the disk. Paths are absolute, and those of folders end in a slash."""

    def __init__(self, known: Digests) -> None:
        self._known = known
        self._listings: dict[str, set[str]] = {}
        self._trees: dict[str, list[str]] = {}

    def matches(self, folder: str, pattern: str) -> list[str]:
        return self._matches_in([folder], pattern)

    def _matches_in(self, folders: list[str], pattern: str) -> list[str]:
        part, _, rest = pattern.partition("/")
        if part == "**":
            return self._matches_in([each for folder in folders for each in self._tree(folder)], rest)
        if glob.has_magic(_ESCAPED.sub("", part)):
            accepts = re.compile(fnmatch.translate(part)).match
            listed = ((folder, name) for folder in folders for name in self.listing(folder))
            found = [folder + name for folder, name in listed if accepts(name.removesuffix("/"))]
        else:
            literal = _ESCAPED.sub(r"\1", part)
            found = [folder + name for folder in folders for name in self.named(folder, literal)]
        return self._matches_in([path for path in found if path.endswith("/")], rest) if rest else found

    def _tree(self, top: str) -> list[str]:
        """A folder and all those below it."""
        if top not in self._trees:
            tree = [top]
            for folder in tree:
                tree += [folder + name for name in self.subfolders(folder)]
            self._trees[top] = tree
        return self._trees[top]

    def named(self, folder: str, name: str) -> list[str]:
        signature = self._known.seen.note(folder + name)
        return [name + "/" * stat.S_ISDIR(stats.mode(signature))] if signature else []

    def subfolders(self, folder: str) -> list[str]:
        names = (name for name in self.listing(folder) if name.endswith("/"))
        return [name for name in names if not os.path.islink(folder + name[:-1])]

    def listing(self, folder: str) -> set[str]:
        if folder not in self._listings:
            names = self._listings[folder] = set()
            exists = self._known.seen.note(folder[:-1] or "/")
            if exists and os.path.isdir(folder) and os.access(folder, os.R_OK):
                with os.scandir(folder) as entries:
                    names.update(entry.name + "/" * entry.is_dir() for entry in entries)
                names.discard("__pycache__/")
        return self._listings[folder]


class Checkout(Disk):
    """Matches patterns in the checkout as scanned, with what stays out of the overlay. Paths are relative."""

    def __init__(self, root: Path, snapshot: Snapshot, known: Digests) -> None:
        super().__init__(known)
        self._root, self._snapshot = f"{root}/", snapshot

    def matches(self, folder: str, pattern: str) -> list[str]:
        # Dozens of names are looked for in all folders, so those searches go by an index.
        name = pattern.removeprefix("**/")
        if name == pattern or "/" in name or glob.has_magic(name) or folder not in self._folders:
            return super().matches(folder, pattern)
        holders = ((holder, form) for form in (name, f"{name}/") for holder in self._holders.get(form, ()))
        return [holder + form for holder, form in holders if holder.startswith(folder)]

    def named(self, folder: str, name: str) -> list[str]:
        return [form for form in (name, f"{name}/") if form in self.listing(folder)]

    def subfolders(self, folder: str) -> list[str]:
        # Build trees and environments are looked into only by their names.
        return [name for name in self._folders.get(folder, ()) if folder + name in self._folders]

    def listing(self, folder: str) -> set[str]:
        if folder in self._folders or not self._snapshot.is_unwalked(folder):
            return self._folders.get(folder, set())
        return super().listing(self._root + folder)

    @functools.cached_property
    def _folders(self) -> dict[str, set[str]]:
        snapshot = self._snapshot
        is_unwalked = functools.cache(snapshot.is_unwalked)
        walked = (path for path in snapshot.files if not is_unwalked(path[: path.rfind("/") + 1]))
        return folders_of([*(walked if snapshot.looked_for else snapshot.files), *snapshot.left_out])

    @functools.cached_property
    def _holders(self) -> dict[str, list[str]]:
        """For each name, the folders that have it."""
        holders = defaultdict(list)
        for folder, names in self._folders.items():
            for name in names:
                holders[name].append(folder)
        return holders

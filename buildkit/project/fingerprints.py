"""The one function that gives an input's present digest, for both the decision and its explanation.

For a search, that is of the names that match: what a glob, an `if(EXISTS)` or a `find_path` would see now.
"""

import fnmatch
import functools
import glob
import os
import re
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from buildkit.base import debug, digests, files, git_questions, stats
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.model import inputs
from buildkit.model.inputs import Change, Digested, FileContent, FolderNames, Input, Search, Setting
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES, Snapshot
from buildkit.project import environment
from buildkit.shim import version

_ESCAPED = re.compile(r"\[([*?\[])\]")
# PATH differs from shell to shell. It changes the code only through what is found on it.
_FOUND_ON_PATH = ("cc", "c++", "gcc", "g++", "as", "ld", "nvcc")


class Fingerprints:
    def __init__(self, project: Project, snapshot: Snapshot, known: Digests) -> None:
        self._project, self.snapshot, self._known = project, snapshot, known
        # The files of the checkout that were asked about.
        self.consulted: set[str] = set()
        # Those that were asked about and are in the checkout, but not in the overlay.
        self.missed: set[str] = set()
        self.disk = Disk(known)
        self._checkout = Checkout(project.checkout, snapshot, known)
        self._slow_answers: Digested = {}

    def of(self, given: Input) -> str:
        match given:
            case FileContent(path) if os.path.isabs(path):
                return self._known.file(path)
            case FileContent(path):
                self.consulted.add(path)
                entry = self.snapshot.files.get(path)
                return entry.digest if entry else self.of(Search("", glob.escape(path)))
            case FolderNames(path) if os.path.isabs(path):
                return self._known.folder(path[:-1] or "/")
            case FolderNames(path):
                names = self._folders.get(path)
                return ABSENT if names is None else digests.of_names(name.rstrip("/") for name in names)
            case inputs.Variable(pattern):
                # A setup.py sees them all.
                env = self._project.service_env
                values = [f"{name}={env[name]}" for name in environment.matching(env, [pattern])]
                return digests.of_names(values) if values else ABSENT
            case inputs.Shipped(_, source):
                self.consulted.add(source)
                return ABSENT if source and source not in self.snapshot.files else "shipped"
            case Setting():
                return self.settings.get(given, ABSENT)
            case _:
                if given not in self._slow_answers:
                    self._slow_answers[given] = self._work_out(given)
                return self._slow_answers[given]

    def take(self, wanted: Iterable[Input]) -> Digested:
        return {each: self.of(each) for each in wanted}

    def take_after_step(self, wanted: Iterable[Input], started: float) -> Digested:
        """The digests of what a step read. A file outside the overlay that changed since it began is unsettled."""
        taken = self.take(wanted)
        for each in taken:
            if isinstance(each, FileContent) and os.path.isabs(each.path):
                signature = self._known.seen.note(each.path)
                if signature and started <= stats.unpack(signature).ctime_ns / 1e9 <= time.time():
                    taken[each] = inputs.UNSETTLED
        return taken

    def changes(self, recorded: Digested, *, settings: bool = False) -> list[Change]:
        """How things now differ from what was recorded. With `settings`, one that is new counts too."""
        changes = []
        for each, before in (dict.fromkeys(self.settings if settings else (), ABSENT) | recorded).items():
            if (now := self.of(each)) != before:
                debug.say(f"{inputs.in_words(each)} was {before[:12]}, and is {now[:12]}")
                how: inputs.How = "added" if before == ABSENT else "removed" if now == ABSENT else "changed"
                changes.append(Change(each, how))
        return changes

    @functools.cached_property
    def settings(self) -> Digested:
        """What every build depends on, as digests, so that no secret is stored."""
        project, config, env = self._project, self._project.config, self._project.build_env
        found = {name: shutil.which(name, path=env.get("PATH")) for name in _FOUND_ON_PATH}
        for folder in env.get("PATH", "").split(os.pathsep):
            self._known.seen.note(folder)
        backend = (project.backend, project.subfolder, project.script, config.setup_args, config.source_dir)
        values = {
            "preset": project.preset_name,
            "arch": " ".join(project.archs),
            inputs.ACCELERATE.name: config.accelerate,
            # An upgrade that changes how a build is made, or how its inputs are found, may mend either.
            inputs.BUILDKIT.name: " ".join(map(self._known.file, version.sources("backends", "probes"))),
            "python": f"{project.python.executable} {project.python.version}",
            "torch": repr(project.python.torch),
            "cmake": self._known.file(project.toolchain.cmake),
            "cmake_preset": config.cmake_preset or "",
            "install_prefix": config.install_prefix,
            "backend": repr(backend),
            **{f"{name} on PATH": os.path.realpath(path) for name, path in found.items() if path},
            **{f"cache variable {name}": value for name, value in project.cache_variables.items()},
            **{f"${name}": value for name, value in environment.affecting_code(project).items()},
        }
        return {Setting(name): digests.of_bytes(value) for name, value in values.items()}

    def input_at(self, path: str) -> FileContent | FolderNames | None:
        """The input at an absolute path that a tool read. None for what the build itself made."""
        work = self._project.work
        if not path.startswith(f"{work.path}/"):
            return inputs.at(path)
        inside = files.relative_to(path, work.overlay)
        return None if inside is None else inputs.at(inside)

    def inputs_at(self, paths: Iterable[str]) -> set[Input]:
        return {found for path in paths if (found := self.input_at(path))}

    def below(self, folder: str) -> list[str]:
        """The paths of a folder and of all that is in it."""
        if not os.path.isabs(folder):
            known = dict.fromkeys([folder, *self._folders, *self.snapshot.files])
            return [path for path in known if path.startswith(folder)]
        walked = ((top, names) for top, _, names in os.walk(folder) if "__pycache__" not in top)
        return [os.path.join(top, name) for top, names in walked for name in ["", *names]]

    def _work_out(self, given: Search | inputs.SourceNames | inputs.GitAnswer | inputs.CpuFeatures) -> str:
        match given:
            case Search(folder, pattern):
                found = self._search(folder, pattern)
                return digests.of_names(found) if found else ABSENT
            case inputs.SourceNames():
                sources = (path for path in self.snapshot.files if path.endswith(SOURCE_SUFFIXES))
                return digests.of_names(sources)
            case inputs.GitAnswer(folder, arguments):
                if git_questions.reads_working_files(arguments):
                    self.consulted.update(self.snapshot.files)
                return git_questions.digest(git_questions.ask(self._project.checkout / folder, arguments))
            case inputs.CpuFeatures():
                # The clock speeds in the same file never hold still.
                lines = files.read_text(inputs.CPU_FILE).splitlines()
                steady = {line for line in lines if line.startswith(("flags", "Features", "model name"))}
                return digests.of_names(steady)

    def _search(self, folder: str, pattern: str) -> set[str]:
        if os.path.isabs(folder):
            return set(self.disk.matches(folder, pattern.removesuffix("/")))
        if pattern == "*/":
            return {name for name in self._folders.get(folder, ()) if name.endswith("/")}
        found, snapshot = set(self._checkout.matches(folder, pattern)), self.snapshot
        if self._project.editable:  # Its modules lie among the sources, and are what gets built.
            modules = tuple(suffix for suffix in self._project.python.suffixes if suffix != ".so")
            found = {path for path in found if path in snapshot.files or not path.endswith(modules)}
        uncopied = (path for path in found if path not in snapshot.files and path not in self._folders)
        missed = {path for path in uncopied if path not in snapshot.looked_for}
        self.missed |= missed
        # What ran without them must run again once they are copied.
        return found | {f"//{path}" for path in missed}

    @functools.cached_property
    def _folders(self) -> dict[str, set[str]]:
        return folders_of(self.snapshot.files)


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

"""The one function that gives an input's present digest, for both the decision and its explanation."""

import functools
import glob
import os
import shutil
import time
from collections.abc import Iterable

from buildkit.base import debug, digests, files, git_questions, stats
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.model import inputs
from buildkit.model.inputs import Change, Digested, FileContent, FolderNames, Input, Search, Setting
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES, Snapshot
from buildkit.project import environment, lookups
from buildkit.shim import version

# PATH differs from shell to shell. It changes the code only through what is found on it.
_FOUND_ON_PATH = ("cc", "c++", "gcc", "g++", "as", "ld", "nvcc")


class Fingerprints:
    def __init__(self, project: Project, snapshot: Snapshot, known: Digests) -> None:
        self._project, self.snapshot, self._known = project, snapshot, known
        # The files of the checkout that were asked about.
        self.consulted: set[str] = set()
        # Those that were asked about and are in the checkout, but not in the overlay.
        self.missed: set[str] = set()
        self.disk = lookups.Disk(known)
        self._checkout = lookups.Checkout(project.checkout, snapshot, known)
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
        """Like `take`, but a file outside the overlay that changed since the step began is unsettled."""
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
        return lookups.folders_of(self.snapshot.files)

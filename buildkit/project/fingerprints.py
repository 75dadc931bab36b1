"""The one function that gives an input's present digest, for both the decision and its explanation."""

import functools
import glob
import os
import shutil
from collections.abc import Iterable

from buildkit.base import debug, digests, files, git_questions
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.base.errors import Failure, some
from buildkit.compile import version
from buildkit.model.inputs import LOOKUP, SOURCE_NAMES, Change, Inputs
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES, Snapshot
from buildkit.project import environment, lookups

CPU = "/proc/cpuinfo"
ACCELERATE = "=accelerate"
BUILDKIT = "=buildkit's version"
# The code that makes a build and records what it read. An upgrade that changes it may mend either.
_OWN_CODE = ("compile", "driver")
# PATH differs from shell to shell. It changes the code only through what is found on it.
_FOUND_ON_PATH = ("cc", "c++", "gcc", "g++", "as", "ld", "nvcc")


class Fingerprints:
    def __init__(self, project: Project, snapshot: Snapshot, known: Digests) -> None:
        self._project = project
        self.snapshot = snapshot
        self._known = known
        # The files of the checkout that were asked about.
        self.consulted: set[str] = set()
        # Those that were asked about and are in the checkout, but not in the overlay.
        self.missed: set[str] = set()
        self.disk = lookups.Disk(known)
        self._checkout = lookups.Checkout(project.checkout, snapshot, known)
        self._answers: dict[str, str] = {}

    def of(self, key: str) -> str:
        if key[0] == "!" or key == SOURCE_NAMES or (key[0] in "./" and LOOKUP in key):
            if key not in self._answers:
                self._answers[key] = self._work_out(key)
            return self._answers[key]
        if key[0] == "/":
            if key == CPU:
                return _cpu_features()
            return self._known.folder(key[:-1] or "/") if key[-1] == "/" else self._known.file(key)
        if key[0] == ".":
            path = key[2:]
            if key[-1] == "/":
                names = self._folders.get(path)
                return ABSENT if names is None else digests.of_names(name.rstrip("/") for name in names)
            self.consulted.add(path)
            entry = self.snapshot.files.get(path)
            return entry.digest if entry else self.of(f".{LOOKUP}{glob.escape(path)}")
        if key[0] == "$":
            env = self._project.build_env
            values = [f"{name}={env[name]}" for name in environment.matching(env, [key[1:]])]
            return digests.of_names(values) if values else ABSENT
        return self.settings.get(key, ABSENT)

    def require_none_missed(self) -> None:
        if self.missed:
            message = (
                f"the build looks for {some(sorted(self.missed))}, which is not among the copied sources"
            )
            raise Failure("left-out", message, "Run `buildkit rebuild`, which copies it.")

    def take(self, keys: Iterable[str]) -> dict[str, str]:
        return {key: self.of(key) for key in keys}

    def changes(self, inputs: Inputs, *, settings: bool = False) -> list[Change]:
        """How things now differ from `inputs`. With `settings`, one that is new counts too."""
        recorded = (dict.fromkeys(self.settings, ABSENT) if settings else {}) | inputs.digests
        changes = []
        for key, before in recorded.items():
            if (now := self.of(key)) != before:
                debug.say(f"{key} was {before[:12]}, and is {now[:12]}")
                how = "added" if before == ABSENT else "removed" if now == ABSENT else "changed"
                changes.append(Change(key, how))
        return changes

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """All that every build depends on, whatever it reads. Digests, so that no secret is stored."""
        project, config, env = self._project, self._project.config, self._project.build_env
        watched = [*project.preset.environment.inputs, *config.pass_env, *project.preset.env, *config.env]
        passed = environment.matching(env, project.preset.environment.passed)
        found = {name: shutil.which(name, path=env.get("PATH")) for name in _FOUND_ON_PATH}
        for folder in env.get("PATH", "").split(os.pathsep):
            self._known.seen.note(folder)
        values = {
            "=preset": project.preset_name,
            "=arch": " ".join(project.archs),
            ACCELERATE: config.accelerate,
            BUILDKIT: " ".join(map(self._known.file, _own_sources())),
            "=python": f"{project.python.executable} {project.python.version}",
            "=torch": repr(project.python.torch),
            "=cmake": self._known.file(project.toolchain.cmake),
            "=cmake_preset": config.cmake_preset or "",
            "=install_prefix": config.install_prefix,
            **{f"={name} on PATH": os.path.realpath(path) for name, path in found.items() if path},
            **{f"=cache variable {name}": value for name, value in project.cache_variables.items()},
        }
        for name in environment.matching(env, watched):
            if name not in passed or name in config.pass_env:
                values[f"=${name}"] = _without_repeats(env[name]) if name.endswith("PATH") else env[name]
        return {key: digests.of_bytes(value) for key, value in values.items()}

    def key_for(self, path: str) -> str | None:
        """The key of a path that a tool read; None for what the build itself made."""
        work = self._project.work
        if not path.startswith(f"{work.path}/"):
            return path
        inside = files.relative_to(path, work.overlay)
        return None if inside is None else f"./{inside}"

    def lookup_key(self, folder: str, pattern: str) -> str | None:
        """The key of a search for a glob pattern in a folder."""
        key = self.key_for(os.path.join(folder, ""))
        return key and f"{key[:-1]}{LOOKUP}{pattern}"

    def folder_keys(self, key: str) -> list[str]:
        """The keys of a folder and of all that is below it."""
        if key[0] == ".":
            folders = [f"./{folder}" for folder in self._folders if folder.startswith(key[2:])]
            return [key, *folders, *(f"./{path}" for path in self.snapshot.files if path.startswith(key[2:]))]
        return [
            os.path.join(folder, name)
            for folder, _, names in os.walk(key)
            for name in ["", *names]
            if "__pycache__" not in folder
        ]

    def _work_out(self, key: str) -> str:
        snapshot = self.snapshot
        if key == SOURCE_NAMES:
            return digests.of_names(path for path in snapshot.files if path.endswith(SOURCE_SUFFIXES))
        if key[0] == "!":
            if git_questions.reads_working_files(key):
                self.consulted.update(snapshot.files)
            return git_questions.digest(git_questions.ask(self._project.checkout, key))
        folder, _, pattern = key.partition(LOOKUP)
        if key[0] == "/":
            found = set(self.disk.matches(f"{folder}/", pattern))
        else:
            found = set(self._checkout.matches(f"{folder}/"[2:], pattern))
            missed = {
                path
                for path in found
                if not (path in snapshot.files or path in self._folders or path in snapshot.looked_for)
            }
            self.missed |= missed
            # What ran without them must run again once they are copied.
            found |= {f"{LOOKUP}{path}" for path in missed}
        return digests.of_names(found) if found else ABSENT

    @functools.cached_property
    def _folders(self) -> dict[str, set[str]]:
        return lookups.folders_of(self.snapshot.files)


def _own_sources() -> list[str]:
    package = os.path.dirname(os.path.dirname(__file__))
    return [path for room in _OWN_CODE for path in version.sources(f"{package}/{room}")]


def _without_repeats(search_path: str) -> str:
    """Sourcing an SDK's script twice lengthens a search path and changes nothing."""
    return os.pathsep.join(dict.fromkeys(search_path.split(os.pathsep)))


def _cpu_features() -> str:
    """The part of /proc/cpuinfo that can change code; the clock speeds in it never hold still."""
    lines = files.read_text(CPU).splitlines()
    return digests.of_names({line for line in lines if line.startswith(("flags", "Features", "model name"))})

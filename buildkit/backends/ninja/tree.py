"""A build tree, and what buildkit remembers about how its files were made."""

import functools
import os
import shutil
import time
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from buildkit.backends.cmake.file_api import Component
from buildkit.backends.ninja import git_wrapper
from buildkit.backends.ninja.written import Written
from buildkit.base import cachefile, files, stats
from buildkit.base.digest_index import Digests
from buildkit.base.events import Events
from buildkit.model.inputs import UNSETTLED, is_about_names
from buildkit.model.project import Project
from buildkit.model.record import TimelineStep
from buildkit.project import remote_cache
from buildkit.project.fingerprints import BUILDKIT, CPU, Fingerprints
from buildkit.source.overlay import Overlay


class Translation(Struct):
    """What one hipify command last left in the build tree."""

    source_folder: str
    output_folder: str
    # Sums up its inputs and outputs; None from before a run until that run has ended well.
    stamp: str | None = None
    killed: bool = False
    # Relative to the two folders: the files that it copied, and each generated file's source.
    copies: list[str] = []
    generated: dict[str, str] = {}
    # For each generated file, its digest and its source's.
    digests: dict[str, tuple[str, str]] = {}

    def paths(self) -> Iterator[str]:
        return (f"{self.output_folder}/{name}" for name in (*self.copies, *self.generated))


class LastRun(Struct):
    """The last good run of a link or a custom command."""

    command: str
    # By key, what it read of the checkout and the machine.
    read: dict[str, str]
    # By path, its declared inputs and its outputs in the work dir.
    files: dict[str, str]


class State(Struct):
    # The digest of the code that wrote all this, and the receipts.
    buildkit: str = ""
    ninja: str = ""
    # What the last good configure read; None while there is none.
    configured: dict[str, str] | None = None
    # Set during a step that may leave files behind of which nothing is known.
    unfinished: str = ""
    summary: str = ""
    components: dict[str, Component] = {}
    translations: dict[str, Translation] = {}
    # By its first output.
    made: dict[str, LastRun] = {}


class Tree:
    """Only looks, until `prepare` is called."""

    def __init__(self, project: Project, fingerprints: Fingerprints, known: Digests, events: Events) -> None:
        self.project = project
        self.fingerprints = fingerprints
        self.known = known
        self.events = events
        self.folder = project.work.build
        self.overlay = Overlay(project.work)
        # Another version of Ninja deletes the log and so rebuilds everything: the tree keeps its own.
        self.ninja = self.folder / "buildkit-ninja"
        self.started = time.time()
        self.timeline: list[TimelineStep] = []
        self._state_path = self.folder / "buildkit.state"

    @functools.cached_property
    def state(self) -> State:
        saved, version = cachefile.load(self._state_path), self.fingerprints.settings[BUILDKIT]
        return msgspec.convert(saved, State) if saved and saved.get("buildkit") == version else State(version)

    @functools.cached_property
    def written(self) -> Written:
        return Written(self.project.work, self.known)

    @functools.cached_property
    def env(self) -> dict[str, str]:
        project = self.project
        folders = [
            str(git_wrapper.path_in(project.work.tools).parent),
            project.build_env.get("PATH", os.defpath),
        ]
        return project.build_env | {
            # Bytecode would hide a generator's edit if it kept its size within the second.
            "PYTHONDONTWRITEBYTECODE": "1",
            "LC_ALL": "C.UTF-8",
            "PATH": os.pathsep.join(folders),
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_CEILING_DIRECTORIES": str(project.work.path),
            **remote_cache.environment(
                project.config.cache.remote if project.toolchain.ccache else None, self.events
            ),
        }

    def prepare(self) -> None:
        project, work = self.project, self.project.work
        if not self.state.ninja:
            if self.folder.exists():
                self.events.say(
                    "repaired", "the build tree's index was damaged or another version's: starting afresh"
                )
            files.remove_tree(self.folder)
            files.remove_tree(work.aside)
            self.folder.mkdir(parents=True)
        if self.known.file(self.ninja) != self.state.ninja or not os.access(self.ninja, os.X_OK):
            files.remove_tree(self.ninja)
            shutil.copy(project.toolchain.ninja, self.ninja)
            self.state.ninja = self.known.file(self.ninja)
            self.save()
        if project.toolchain.git:
            places = (
                project.toolchain.git,
                project.checkout,
                work.overlay,
                work.build,
                work.fetched,
                work.tools,
            )
            git_wrapper.install(git_wrapper.Places(*map(str, places)))
        else:
            files.remove_tree(git_wrapper.path_in(work.tools))

    def save(self) -> None:
        cachefile.save(self._state_path, msgspec.to_builtins(self.state))

    def step(self, label: str, name: str, start: float, seconds: float | None = None) -> float:
        """Puts a step on the timeline, and returns its length."""
        length = time.time() - start if seconds is None else seconds
        self.timeline.append(TimelineStep(label, name, round(start - self.started, 3), round(length, 3)))
        return length

    def keys_for(self, paths: Iterable[str]) -> set[str]:
        return {key for path in paths if (key := self.fingerprints.key_for(path))}

    def fingerprint(self, keys: Iterable[str], *, read_since: float) -> dict[str, str]:
        """The overlay is frozen, but a file outside it may have changed after the step read it."""
        taken = self.fingerprints.take(keys)
        for key in taken:
            if key[0] == "/" and not is_about_names(key) and key != CPU:
                signature = self.known.seen.note(key)
                if signature and read_since <= stats.unpack(signature).ctime_ns / 1e9 <= time.time():
                    taken[key] = UNSETTLED
        return taken

    def git_answers(self) -> dict[str, str]:
        """What the step that has just run was told about the checkout."""
        answers, warnings = git_wrapper.heard(self.project.work.tools)
        for warning in warnings:
            self.events.warn(warning)
        return answers

"""A build tree, and what buildkit remembers about how its files were made."""

import shutil
import time
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from buildkit.base import cachefile, files, stats
from buildkit.base.digests import Digests
from buildkit.base.events import Events
from buildkit.driver import remote_cache
from buildkit.driver.file_api import Component
from buildkit.model.inputs import UNSETTLED
from buildkit.model.project import Project
from buildkit.model.record import Step
from buildkit.project.fingerprints import BUILDKIT, CPU, Fingerprints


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


class State(Struct):
    # The digest of the code that wrote all this, and the receipts.
    buildkit: str = ""
    # What the last good configure read; None while there is none.
    configured: dict[str, str] | None = None
    summary: str = ""
    components: dict[str, Component] = {}
    translations: dict[str, Translation] = {}
    # For each link and custom command, by its first output, what it read.
    made: dict[str, dict[str, str]] = {}


class Tree:
    def __init__(self, project: Project, prints: Fingerprints, known: Digests, events: Events) -> None:
        self.project = project
        self.prints = prints
        self.known = known
        self.events = events
        self.folder = project.work.build
        self.started = time.time()
        self.timeline: list[Step] = []
        self._state_path = self.folder / "buildkit.state"
        saved = cachefile.load(self._state_path)
        if saved and saved.get("buildkit") != prints.settings[BUILDKIT]:
            saved = None
        self.state = msgspec.convert(saved, State) if saved else State(prints.settings[BUILDKIT])
        # Another version of Ninja deletes the log and so rebuilds everything: the tree keeps its own.
        self.ninja = self.folder / "buildkit-ninja"
        if not saved:
            if self.folder.exists():
                events.say(
                    "repaired", "the build tree's index was damaged or another version's: starting afresh"
                )
            files.remove_tree(self.folder)
            self.folder.mkdir(parents=True)
            shutil.copy(project.toolchain.ninja, self.ninja)
            self.save()
        self.env = project.build_env | {
            # Bytecode would hide a generator's edit if it kept its size within the second.
            "PYTHONDONTWRITEBYTECODE": "1",
            "LC_ALL": "C.UTF-8",
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_CEILING_DIRECTORIES": str(project.work.path),
            **remote_cache.environment(
                project.config.cache.remote if project.toolchain.ccache else None, events
            ),
        }

    def save(self) -> None:
        cachefile.save(self._state_path, msgspec.to_builtins(self.state))

    def step(self, label: str, name: str, start: float, seconds: float | None = None) -> float:
        """Puts a step on the timeline, and returns its length."""
        length = time.time() - start if seconds is None else seconds
        self.timeline.append(Step(label, name, round(start - self.started, 3), round(length, 3)))
        return length

    def keys_for(self, paths: Iterable[str]) -> set[str]:
        return {key for path in paths if (key := self.prints.key_for(path))}

    def fingerprint(self, keys: Iterable[str], *, read_since: float) -> dict[str, str]:
        """The overlay is frozen, but a file outside it may have changed after the step read it."""
        taken = self.prints.take(keys)
        for key in taken:
            if key[0] == "/" and key[-1] != "/" and key != CPU:
                signature = self.known.note(key)
                if signature and read_since <= stats.unpack(signature).ctime_ns / 1e9 <= time.time():
                    taken[key] = UNSETTLED
        return taken

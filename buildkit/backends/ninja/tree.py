"""A build tree: its folder, its own Ninja, its state, and the environment that commands run in."""

import contextlib
import functools
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from buildkit.backends.api import BuildContext, LeftOut
from buildkit.backends.ninja import git_wrapper
from buildkit.base import cachefile, files, workroot
from buildkit.base.digest_index import Digests
from buildkit.base.errors import UsageError
from buildkit.model.inputs import BUILDKIT, Digested, FileContent, FolderNames, GitAnswer
from buildkit.project import remote_cache
from buildkit.source.overlay import Overlay

_FOLDER = "folder"
# A file's time is only as fine as the kernel's tick.
_SLACK_S = 0.05

# Per path: its inode, size and ctime. Of a folder only that it is there.
Listing = dict[str, tuple[int, int, int]]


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

    def results(self) -> dict[str, str]:
        return {name: digest for name, (digest, _) in self.digests.items()}

    def changed_since(self, results: dict[str, str]) -> dict[str, str]:
        """The generated files that differ from those results, each with its source, as full paths."""
        changed = (name for name, digest in self.results().items() if results.get(name) != digest)
        return {f"{self.output_folder}/{n}": f"{self.source_folder}/{self.generated[n]}" for n in changed}


class LastRun(Struct):
    """The last good run of a link or a custom command."""

    command: str
    # What it read of the checkout and the machine.
    read: Digested
    # By path, its declared inputs and its outputs in the work dir.
    files: dict[str, str]


class TreeState(Struct):
    """What buildkit remembers about how the files of a build tree were made."""

    # The digest of the code that wrote all this, and the receipts.
    buildkit: str = ""
    ninja: str = ""
    # What the last good configure read; None while there is none.
    configured: Digested | None = None
    # Set during a step that may leave files behind of which nothing is known.
    unfinished: str = ""
    summary: str = ""
    # Where a project's script has put CMake's build tree, and how it has changed the variables for it.
    folder: str = ""
    env: dict[str, str | None] = {}
    # The digest of the script, if it fails unless it runs CMake by itself.
    runs_own_cmake: str = ""
    # Those that commands run in, besides the build tree.
    folders: list[str] = []
    translations: dict[str, Translation] = {}
    # By its first output.
    made: dict[str, LastRun] = {}
    # Those whose files are kept for drafts.
    earlier_links: dict[str, list[LastRun]] = {}


class Artifacts:
    """The files that the configure and custom commands wrote in the work dir, and which of them wrote each.

    That tells when one is damaged, and what must go with a command so that it runs as in a clean build.
    """

    def __init__(self, path: Path, known: Digests) -> None:
        self._path, self._known = path, known
        saved = cachefile.load(path)
        self.is_lost = saved is None
        # By path: its digest, and the commands that may have written it, or None for the configure.
        self._files: dict[str, tuple[str, list[str] | None]] = saved or {}

    def configured(self) -> dict[str, str]:
        return {path: digest for path, (digest, makers) in self._files.items() if makers is None}

    def generated(self) -> dict[str, list[str]]:
        return {path: makers for path, (_, makers) in self._files.items() if makers is not None}

    def damaged(self, paths: Iterable[str]) -> Iterator[str]:
        return (path for path in paths if self._digest(path) != self._files[path][0])

    def note_configure(self, paths: Iterable[str], kept: Iterable[str]) -> None:
        """Notes the configure's files. Of the generated ones, only those that are `kept` stay known."""
        generated = {path: self._files[path] for path in kept}
        self._files = generated | {path: (self._digest(path), None) for path in paths}
        self._save()

    def note_commands(self, before: Listing, after: Listing, spans: dict[str, tuple[float, float]]) -> None:
        """Gives each file that has changed to all commands whose time span it was written in."""
        widened = {name: (start - _SLACK_S, end + _SLACK_S) for name, (start, end) in spans.items()}
        for path in before.keys() - after.keys():
            self._files.pop(path, None)
        for path, status in after.items():
            if before.get(path) != status:
                when = status[2] / 1e9 or os.lstat(path).st_ctime
                makers = [name for name, (start, end) in widened.items() if start < when < end]
                # What the configure wrote must never go with a command that only changed it.
                is_configured = path in self._files and self._files[path][1] is None
                self._files[path] = (self._digest(path), None if is_configured else makers or list(spans))
        if before != after:
            self._save()

    def remove(self, commands: set[str]) -> set[str]:
        """Deletes what these commands wrote, and returns all that may have written any of it."""
        doomed = {path: makers for path, makers in self.generated().items() if commands.intersection(makers)}
        for path in sorted(doomed, reverse=True):
            if self._files.pop(path)[0] == _FOLDER:
                with contextlib.suppress(OSError):
                    os.rmdir(path)
                doomed[path] = []
            else:
                files.remove_tree(path)
        if doomed:
            self._save()
        return commands.union(*doomed.values())

    def _digest(self, path: str) -> str:
        if os.path.islink(path):
            return f"link {os.readlink(path)}"
        return _FOLDER if os.path.isdir(path) else self._known.file(path)

    def _save(self) -> None:
        cachefile.save(self._path, self._files)
        self.is_lost = False


class Tree:
    """A build tree. It changes nothing on disk until `prepare` is called."""

    def __init__(self, context: BuildContext) -> None:
        self.project, self.fingerprints, self.digests = context.project, context.fingerprints, context.digests
        self.events, self.timeline = context.events, context.timeline
        self.is_for_a_draft, self.instances = context.draft, context.instances
        self.plain_sources = context.plain_sources
        self.work, self.work_prefix = context.project.work, f"{context.project.work.path}/"
        self.overlay = Overlay(self.work)
        # Another version of Ninja deletes the log and so rebuilds everything: the tree keeps its own.
        self.ninja = self.work.build / "buildkit-ninja"
        self._state_path = self.work.build / "buildkit.state"

    @property
    def folder(self) -> Path:
        """Where Ninja runs."""
        return Path(self.state.folder) if self.state.folder else self.work.build

    @functools.cached_property
    def state(self) -> TreeState:
        saved = cachefile.load(self._state_path)
        version = f"{self.fingerprints.settings[BUILDKIT]} {self.project.backend} {self.project.subfolder}"
        is_ours = saved and saved.get("buildkit") == version
        return msgspec.convert(saved, TreeState) if is_ours else TreeState(version)

    @functools.cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.work.build / "buildkit.written", self.digests)

    @property
    def env(self) -> dict[str, str]:
        return {name: value for name, value in (self._env | self.state.env).items() if value is not None}

    @functools.cached_property
    def _env(self) -> dict[str, str]:
        project = self.project
        folders = [str(git_wrapper.path_in(self.work.tools).parent)]
        folders.append(project.build_env.get("PATH", os.defpath))
        if project.makes_wheel:
            tools = (project.python.executable, project.toolchain.ninja, project.toolchain.cmake)
            folders += map(os.path.dirname, tools)
        remote = project.config.cache.remote if project.toolchain.ccache else None
        return project.build_env | {
            # Bytecode would hide a generator's edit if it kept its size within the second.
            "PYTHONDONTWRITEBYTECODE": "1",
            "LC_ALL": "C.UTF-8",
            "PATH": os.pathsep.join(folders),
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_CEILING_DIRECTORIES": str(project.work.path),
            **remote_cache.environment(remote, self.events),
        }

    def prepare(self) -> None:
        project, work = self.project, self.work
        if not workroot.runs_programs(work.path):
            message = f"{work.path} is on a disk that is mounted noexec, where a build cannot run"
            hint = "Set work_dir in buildkit.toml, or BUILDKIT_WORK_DIR, to a folder on another local disk."
            raise UsageError("work-dir", message, hint)
        if not self.state.ninja:
            if work.build.exists():
                message = "the build tree's index was damaged or another version's: starting afresh"
                self.events.say("repaired", message)
            files.remove_tree(work.build)
            files.remove_tree(work.stash)
            work.build.mkdir(parents=True)
        if self.digests.file(self.ninja) != self.state.ninja or not os.access(self.ninja, os.X_OK):
            files.remove_tree(self.ninja)
            shutil.copy(project.toolchain.ninja, self.ninja)
            self.state.ninja = self.digests.file(self.ninja)
            self.save()
        if git := project.toolchain.git:
            places = git, project.checkout, work.overlay, work.build, work.fetched, work.tools
            git_wrapper.install(git_wrapper.Places(*map(str, places)))
        else:
            files.remove_tree(git_wrapper.path_in(work.tools))

    def save(self) -> None:
        cachefile.save(self._state_path, msgspec.to_builtins(self.state))

    def git_answers(self) -> Digested:
        """git's answers to the step that has just run, as inputs. This also shows the wrapper's warnings."""
        answers: Digested = {}
        for question, text in git_wrapper.take_log(self.work.tools):
            if question:
                answers[GitAnswer(question[0], tuple(question[1:]))] = text
            else:
                self.events.warn(text)
        return answers

    def require_nothing_left_out(self) -> None:
        """Raises if the build has looked for a file that the checkout has and the overlay lacks."""
        # What the build has made for itself is not missed: the checkout's is left from another build.
        missed = [path for path in self.fingerprints.missed if not os.path.lexists(self.overlay.path(path))]
        if missed:
            raise LeftOut(missed)

    def additions(self) -> Iterator[str]:
        """The files and folders that a build has put in the overlay."""
        return self.overlay.additions(self.fingerprints.snapshot)

    def listing(self) -> Listing:
        """All that the build has put anywhere, but for buildkit's own files and Ninja's."""
        tops, found = (str(self.work.build), str(self.folder)), {}
        ours = tuple(f"{top}/{start}" for top in tops for start in ("buildkit", ".ninja_"))
        for path in (*files.below(self.work.build), *files.below(self.work.deps), *self.additions()):
            if not (path.startswith(ours) and os.path.dirname(path) in tops):
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(path)
                    signature = status.st_ino, status.st_size, status.st_ctime_ns
                    found[path] = (0, 0, 0) if stat.S_ISDIR(status.st_mode) else signature
        return found

    def in_overlay(self, path: str) -> str:
        """For hipify's copies and translations, what they came from; otherwise the path itself."""
        for known in self.state.translations.values():
            name = files.relative_to(path, known.output_folder)
            if name in known.generated:
                return f"{known.source_folder}/{known.generated[name]}"
        for known in self.state.translations.values():
            if (name := files.relative_to(path, known.output_folder)) is not None:
                return f"{known.source_folder}/{name}"
        return path

    def origin(self, path: str) -> FileContent | FolderNames | None:
        """The input that a path stands for, through hipify."""
        inside = path.startswith(self.work_prefix)
        return self.fingerprints.input_at(self.in_overlay(path) if inside else path)

    def name(self, path: str) -> str:
        """A file's name in reports: relative to the checkout where it can be."""
        found = self.origin(path)
        return found.path if found else os.path.relpath(path, self.folder)

"""A build tree: its folder, its own Ninja, its state, and the environment that commands run in."""

import functools
import os
import shutil
from pathlib import Path

import msgspec

from buildkit.backends.api import BuildContext, LeftOut
from buildkit.backends.ninja import git_wrapper
from buildkit.backends.ninja.state import TreeState
from buildkit.backends.ninja.written import Written
from buildkit.base import cachefile, files, workroot
from buildkit.base.errors import UsageError
from buildkit.model.inputs import BUILDKIT, Digested, GitAnswer
from buildkit.project import remote_cache
from buildkit.source.overlay import Overlay


class Tree:
    """Only looks, until `prepare` is called."""

    def __init__(self, context: BuildContext) -> None:
        self.project, self.fingerprints, self.digests = context.project, context.fingerprints, context.digests
        self.events, self.timeline = context.events, context.timeline
        self.is_for_a_draft = context.draft
        self.overlay = Overlay(self.project.work)
        # Another version of Ninja deletes the log and so rebuilds everything: the tree keeps its own.
        self.ninja = self.project.work.build / "buildkit-ninja"
        self._state_path = self.project.work.build / "buildkit.state"

    @property
    def folder(self) -> Path:
        """Where Ninja runs."""
        return Path(self.state.folder) if self.state.folder else self.project.work.build

    @functools.cached_property
    def state(self) -> TreeState:
        saved = cachefile.load(self._state_path)
        version = f"{self.fingerprints.settings[BUILDKIT]} {self.project.backend} {self.project.subfolder}"
        return (
            msgspec.convert(saved, TreeState)
            if saved and saved.get("buildkit") == version
            else TreeState(version)
        )

    @functools.cached_property
    def written(self) -> Written:
        return Written.load(self.project.work, self.digests)

    @property
    def env(self) -> dict[str, str]:
        return {name: value for name, value in (self._env | self.state.env).items() if value is not None}

    @functools.cached_property
    def _env(self) -> dict[str, str]:
        project = self.project
        folders = [
            str(git_wrapper.path_in(project.work.tools).parent),
            project.build_env.get("PATH", os.defpath),
        ]
        if project.makes_wheel:
            tools = (project.python.executable, project.toolchain.ninja, project.toolchain.cmake)
            folders += map(os.path.dirname, tools)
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
        if not workroot.runs_programs(work.path):
            raise UsageError(
                "work-dir",
                f"{work.path} is on a disk that is mounted noexec, where a build cannot run",
                "Set work_dir in buildkit.toml, or BUILDKIT_WORK_DIR, to a folder on another local disk.",
            )
        if not self.state.ninja:
            if work.build.exists():
                self.events.say(
                    "repaired", "the build tree's index was damaged or another version's: starting afresh"
                )
            files.remove_tree(work.build)
            files.remove_tree(work.aside)
            work.build.mkdir(parents=True)
        if self.digests.file(self.ninja) != self.state.ninja or not os.access(self.ninja, os.X_OK):
            files.remove_tree(self.ninja)
            shutil.copy(project.toolchain.ninja, self.ninja)
            self.state.ninja = self.digests.file(self.ninja)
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

    def git_answers(self) -> Digested:
        """What the step that has just run was told about the checkout."""
        answers, warnings = git_wrapper.heard(self.project.work.tools)
        for warning in warnings:
            self.events.warn(warning)
        return {GitAnswer(folder, tuple(arguments)): digest for (folder, *arguments), digest in answers}

    def require_nothing_left_out(self) -> None:
        """What the build has made for itself is not missed: the checkout's is left from another build."""
        if missed := [
            path for path in self.fingerprints.missed if not os.path.lexists(self.overlay.path(path))
        ]:
            raise LeftOut(missed)

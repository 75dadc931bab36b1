"""Runs the project's own build to its end. Each library of its wheel is a target.

An edit is built without the script only if its last run shows that this gives the same wheel.
`replay.py` decides that.
"""

import contextlib
import functools
import json
import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from buildkit.backends.api import Built
from buildkit.backends.cmake import file_api
from buildkit.backends.cmake.configure import list_lacking_arch, time_plainly
from buildkit.backends.ninja import commands, configure, graph, runner
from buildkit.backends.ninja.backend import NinjaBackend, Staged
from buildkit.backends.ninja.scheduler import Subgraph
from buildkit.backends.wheel import contents, hipify, replay, run, steps
from buildkit.backends.wheel.cmake_calls import CMakeCalls, SeveralConfigures
from buildkit.backends.wheel.replay import Run
from buildkit.backends.wheel.run import Call, Hipify
from buildkit.base import elf, files
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.model.inputs import Digested, FileContent, Input, Shipped
from buildkit.model.record import Compile
from buildkit.project import build_system

_FILE = "buildkit.learned"
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".hip", ".pyx", ".rs")
_NOT_BUILT = ("../", "test", "example", "doc", "bench")
_OF_A_PROJECT_BELOW = ("/setup.py", "/pyproject.toml")


class Learned(Struct):
    """What the last run of the script has shown. Files go by their names in the wheel."""

    # Per target, its libraries. The `default` targets have each library once.
    targets: dict[str, list[str]]
    default: list[str]
    goals: dict[str, list[str]]
    # Where each file is found after a build, but for those that are `copies` of the checkout's.
    places: dict[str, str] = {}
    copies: dict[str, str] = {}
    installs: list[Call] = []
    hipify: Hipify = msgspec.field(default_factory=Hipify)
    uses_torch: bool = False
    warning: str = ""
    # Why the script has to run for each edit, if so; and whether even with none, as its inputs are not known.
    why_rerun: str = ""
    is_unwatched: bool = False


class WheelBackend(NinjaBackend):
    # Set once the script has run for this build.
    _run: Run | None = None
    _read_by_installs: Digested | None = None

    def why_configure(self) -> str:
        if self.context.is_survey:
            return "to learn the targets"
        return configure.cause(self.tree, str(self.tree.work.build)) or self._learned.why_rerun

    def translate_again(self) -> str:
        changed = hipify.run_again(self.tree, self._learned.hipify)
        self._hipified |= changed or {}
        return "hipify translates other files than before" if changed is None else ""

    def write_graph(self, reason: str) -> None:
        tree, before = self.tree, hipify.translation(self.tree).results()
        # The script may keep what it makes from a library, so none of its compiles takes a draft's shortcuts.
        tree.is_for_a_draft = False
        configure.run(tree, reason, str(tree.work.build), self.context.costs.configure, self._learn)
        tree.is_for_a_draft = self.context.draft
        self._hipified |= hipify.translation(tree).changed_since(before)
        if self._learned.why_rerun and not self.context.is_survey:
            when = "in every rebuild" if self._learned.is_unwatched else "for each edit"
            tree.events.once("note", f"{self._learned.why_rerun}, so it runs again {when}")

    def targets(self) -> dict[str, str]:
        return {name: name for name in self._learned.targets}

    def default_targets(self) -> list[str]:
        return self._learned.default

    def goals(self, target: str) -> list[str]:
        return self._learned.goals.get(target, [])

    def uses_torch(self) -> bool:
        return self._learned.uses_torch or super().uses_torch()

    def stage(self, target: str) -> Staged:
        """Stages the target's libraries, and all else of the wheel that is no library or copy of the checkout's."""
        project, learned = self.tree.project, self._learned
        if learned.warning:
            self.tree.events.warn(learned.warning)
        if self._read_by_installs is None:
            self._read_by_installs = replay.install(self.tree, learned.installs)
        others = {name for libraries in learned.targets.values() for name in libraries}
        others -= set(learned.targets[target])
        root, staged = project.work.staging / target, {}
        files.remove_tree(root)
        for name in sorted(learned.places.keys() - others):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            files.clone(Path(learned.places[name]).resolve(), root / name)
            staged[project.path_from_wheel(name)] = root / name
        sources = dict.fromkeys(learned.places, "") | learned.copies
        shipped = (Shipped(project.path_from_wheel(name), source) for name, source in sources.items())
        return Staged(staged, self._read_by_installs | self.tree.fingerprints.take(shipped))

    def outputs(self, target: str) -> Built:
        built, learned = super().outputs(target), self._learned
        if not (learned.why_rerun and self._run):
            return built
        compiles = [
            Compile(self.tree.name(r.source), r.outcome, r.method, [], round(r.seconds, 2), r.peak_bytes)
            for r in self._run.receipts()
        ]
        if learned.is_unwatched:
            script = run.name(self.tree.project)
            compiles.append(Compile(script, "compiled", "plain", [], 0, 0, incomplete=learned.why_rerun))
        return built._replace(compiles=compiles, linked=True)

    def why_no_code_for(self, archs: list[str]) -> tuple[str, str]:
        unknown = "", f"Look for where {self.tree.project.script or 'the project'} sets or filters its archs."
        return (self.tree.state.folder and list_lacking_arch(self.tree.project, archs)) or unknown

    def time_configure(self, sources: Path, build: Path) -> float:
        backend = self.tree.project.backend
        if backend not in ("cmake", "scikit-build-core"):
            message = f"`bench configure` times CMake, and this project is built with {backend}"
            raise UsageError("config", message, "")
        return time_plainly(self.tree.project, sources, build)

    @functools.cached_property
    def _learned(self) -> Learned:
        return msgspec.convert(json.loads(files.read(self.tree.work.build / _FILE)), Learned)

    def _learn(self) -> set[Input]:
        """Runs the script, and returns the inputs that call for another run."""
        tree = self.tree
        done = self._run = self._run_as_it_needs()
        is_survey = self.context.is_survey
        self._learned, read = (self._surveyed(done), done.read) if is_survey else self._from_wheel(done)
        files.write(tree.work.build / _FILE, json.dumps(msgspec.to_builtins(self._learned)))
        # The script may have removed some of CMake's files. What is staged from the wheel must stay whole.
        kept = [*filter(os.path.lexists, tree.artifacts.configured()), *files.below(tree.work.wheel)]
        tree.artifacts.note_configure(kept, tree.artifacts.generated())
        return run.without_its_own_folders(tree, read)

    def _run_as_it_needs(self) -> Run:
        """Runs the script and carries out its calls of CMake, unless it only works with its own."""
        tree = self.tree
        script = os.path.join(tree.project.subfolder, run.name(tree.project))
        version = tree.fingerprints.of(FileContent(script))
        if tree.state.runs_own_cmake != version:
            with contextlib.suppress(SeveralConfigures):
                done = self._run_script(serves_cmake=True)
                is_explained = done.cmake.error or steps.failure(tree, done.steps) or self.context.is_survey
                if is_explained or not (done.answer.failed and done.cmake.is_configured):
                    return self._unless_failed(done)
        done = self._unless_failed(self._run_script(serves_cmake=False))
        tree.state.runs_own_cmake = version
        return done

    def _run_script(self, *, serves_cmake: bool) -> Run:
        tree, start = self.tree, time.time()
        configure.start_clean(tree)
        tree.state.translations.pop(hipify.KEY, None)
        tree.state.folder, tree.state.env = "", {}
        self._forget_graph()
        built: list[Subgraph] = []
        accessed: list[Input] = []
        asked_of_git: set[Input] = set()
        watched = commands.watch_reads(tree)
        cmake = CMakeCalls(tree, lambda goals: built.append(self._build_for_script(goals)))

        def serve(call: Call) -> int | None:
            if not (serves_cmake and (cmake.is_configured or "cmake" in os.path.basename(call.words[0]))):
                return None
            # CMake's reads are watched by themselves, and are not the script's.
            accessed.extend(watched.files())
            asked_of_git.update(tree.git_answers())
            code = cmake.serve(call)
            commands.watch_reads(tree)
            return code

        with steps.announced(tree):
            # Which compile is of which source is known only afterwards.
            if self.context.plain_sources:
                self._install_shim(accelerate="off")
            answer = run.run(tree, self._shim_settings.jobs, serve, is_survey=self.context.is_survey)
            self._install_shim()
        accessed += watched.files()
        ended = [steps.ended(tree, number) for number in range(len(answer.steps))]
        tree.state.folders = sorted({step.folder for step in answer.steps})
        hipify.remember(tree, answer.hipify)
        read = run.script_inputs(tree, answer, ()) | cmake.read | asked_of_git.union(tree.git_answers())
        return Run(tree, start, answer, list(filter(None, ended)), cmake, built, read, set(accessed))

    def _build_for_script(self, goals: list[str]) -> Subgraph:
        self._derive_graph()
        if not self.context.is_survey:
            self._make_or_raise(goals)
        return Subgraph(self.graph, self.graph.edges_for(goals), self._scheduler.receipts)

    def _unless_failed(self, done: Run) -> Run:
        tree, answer = self.tree, done.answer
        steps.show_messages(tree, done.steps)
        # With nothing compiled, a survey's script may well fail later on.
        if not answer.failed or (self.context.is_survey and (answer.steps or done.cmake.is_configured)):
            return done
        # So that `watch` knows what to wait for, and a file that was left out is noticed.
        tree.fingerprints.take(run.without_its_own_folders(tree, done.read | done.accessed))
        if error := done.cmake.error:
            raise (error.kind == "configure" and run.lacking(tree.project, error.message)) or error
        cause = steps.failure(tree, done.steps) or self._prebuilt(done)
        raise cause or run.failure(tree.project, answer.output)

    def _from_wheel(self, done: Run) -> tuple[Learned, set[Input]]:
        tree, project, answer = self.tree, self.tree.project, done.answer
        entries = contents.unpack(tree, answer)
        copies = contents.copies_of_the_checkout(tree, entries)
        made = {name: entry for name, entry in entries.items() if name not in copies}
        libraries = [name for name, entry in made.items() if elf.is_library(entry.file)]
        if not libraries and (refusal := self._lacks_its_extension(done)):
            tree.fingerprints.take(run.without_its_own_folders(tree, done.read))
            raise refusal

        found = replay.plan(done, made, libraries, {str(tree.overlay.path(path)) for path in copies.values()})
        places = {name: str(entry.file) for name, entry in made.items()} | found.places
        if project.editable:  # What the script itself generates is then left to the checkout.
            places = {name: places[name] for name in places if name in libraries or name not in found.fixed}
        if not done.cmake.is_configured:
            self._adopt(done, found.steps)
        default, torch = self._named(libraries) or {project.package: []}, project.python.torch
        targets = self._cmake_names(done, libraries) | default
        learned = Learned(
            targets=targets,
            default=list(default),
            goals={},
            places=places,
            copies=copies,
            installs=[] if found.why_rerun else done.cmake.installs,
            hipify=found.hipify,
            uses_torch=any(torch and path.startswith(torch.folder) for path in answer.files),
            warning=self._unapplied_flags(done),
            why_rerun=found.why_rerun and f"{run.name(project)} {found.why_rerun}",
            is_unwatched=found.is_unwatched,
        )
        for target, names in targets.items():
            goals = (goal for name in names for goal in found.goals.get(name, ()))
            learned.goals[target] = list(dict.fromkeys(goals))
        # Whether the entry points are installed depends on those that pip has put there.
        metadata = tree.fingerprints.inputs_at(filter(None, [project.python.wheel_record]))
        return learned, done.read | found.read | metadata

    def _adopt(self, done: Run, replayed: list[steps.Ended]) -> None:
        """Leaves the build tree as if Ninja had run these steps."""
        tree = self.tree
        steps.write_for_editors(tree, done.answer.steps)
        ran = steps.log_entries(tree, replayed, done.start)
        self._settle([each.step for each in replayed], [each.step.output for each in replayed])
        graph.write_log(tree.folder, ran)
        self._scheduler.ran |= ran
        links = [edge for edge in self.graph.edges() if not edge.is_compile]
        commands.note(tree, self.graph, links, runner.NinjaRun(done.start, ran, [], ""))

    def _settle(self, known: list[run.Step], built: list[str]) -> None:
        files.write(self.tree.folder / "build.ninja", steps.ninja_text(self.tree, known))
        configure.settle(self.tree, outputs=built)
        self._forget_graph()

    def _surveyed(self, done: Run) -> Learned:
        tree = self.tree
        if done.cmake.is_configured:
            libraries = file_api.Reply(tree.folder).libraries()
            paths = [component.libraries[0] for component in libraries.values()]
        else:
            noted = [each.step for each in done.steps if each.is_success and not each.receipt]
            for step in noted:
                files.remove(step.output)
            self._settle(noted, [])
            paths = list(dict.fromkeys(step.output for step in noted if "-shared" in step.words))
        targets = self._named(paths)
        if not (paths or done.answer.programs or done.answer.failed):
            if refusal := self._lacks_its_extension(done):
                raise refusal
            targets = {tree.project.package: []}
        goals = {target: [steps.name_of(tree, path) for path in each] for target, each in targets.items()}
        return Learned(targets, list(targets), goals, why_rerun="only its targets are known")

    def _named(self, libraries: list[str]) -> dict[str, list[str]]:
        """Groups the libraries into targets, each named as its module: in full where two have the same name."""
        project, targets = self.tree.project, dict[str, list[str]]()
        stems = [os.path.basename(name).partition(".")[0] for name in libraries]
        for stem, name in zip(stems, libraries, strict=True):
            is_enough = stems.count(stem) == 1 or os.path.isabs(name)
            target = stem if is_enough else project.module_at(project.path_from_wheel(name))
            targets.setdefault(target, []).append(name)
        return targets

    def _cmake_names(self, done: Run, libraries: list[str]) -> dict[str, list[str]]:
        """CMake's components and targets, which a user may name too, each with its libraries."""
        if not done.cmake.is_configured:
            return {}
        reply = file_api.Reply(self.tree.folder)
        found = {}
        for name, component in (reply.libraries() | reply.components()).items():
            own = set(map(os.path.basename, component.libraries))
            found[name] = [library for library in libraries if os.path.basename(library) in own]
        return {name: each for name, each in found.items() if each}

    def _unapplied_flags(self, done: Run) -> str:
        """A warning of the HIPFLAGS that a compile lacks. CMake passes them on, and setuptools does not."""
        project = self.tree.project
        on_device = [step.words for step in done.answer.steps if "--offload-arch" in " ".join(step.words)]
        lacking = []
        for flag in project.build_env.get("HIPFLAGS", "").split():
            if not all(any(word.startswith(flag.partition("=")[0]) for word in words) for words in on_device):
                lacking.append(flag)
        message = f"{' '.join(lacking)} is not applied: {run.name(project)} does not read HIPFLAGS. "
        message += "As under pip, it has to be in the extension's extra_compile_args"
        return message if lacking else ""

    def _prebuilt(self, done: Run) -> BuildkitError | None:
        answer, script = done.answer, run.name(self.tree.project)
        if not answer.download:
            return None
        names = sorted(name for name, is_by_project in answer.variables.items() if is_by_project)
        message = f"{script} takes a ready-made wheel instead of compiling: {answer.download}"
        hint = f"Set or unset the variable that decides that. It asks for: {some(names, 20) or 'none'}."
        return UsageError("prebuilt", message, hint)

    def _lacks_its_extension(self, done: Run) -> BuildkitError | None:
        """Why a wheel with no library is not the project's whole work, if so. It may be all Python and Triton."""
        project, reason = self.tree.project, f"{run.name(self.tree.project)} compiles nothing"
        folder, names = project.checkout / project.subfolder, self.tree.fingerprints.snapshot.files
        outside = (name for name in names if not project.path_from_checkout(name))
        own = [os.path.relpath(name, project.subfolder or ".") for name in outside]
        below = tuple(f"{os.path.dirname(name)}/" for name in own if name.endswith(_OF_A_PROJECT_BELOW))
        sources = [
            name for name in own if name.endswith(_COMPILED) and not name.startswith(_NOT_BUILT + below)
        ]
        had_library = not project.editable and any(project.package_place.glob("**/*.so"))
        refusal = build_system.no_extension(folder, reason)
        is_refused = had_library or refusal.kind == "jit" or not project.sources
        if sources and not is_refused:
            refusal.hint += f" If the package is all Python, name {some(sources, 3)} under exclude."
            is_refused = True
        return self._prebuilt(done) or run.lacking(project, reason) or (refusal if is_refused else None)

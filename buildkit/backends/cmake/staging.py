"""Has CMake install a target into an empty folder, so that only what this build made can be installed."""

import os
import time
from pathlib import Path

from buildkit.backends.cmake import cmake_presets
from buildkit.backends.cmake.file_api import Component
from buildkit.backends.ninja import access_times
from buildkit.backends.ninja.backend import Staged
from buildkit.backends.ninja.tree import Tree
from buildkit.base import elf, files, process
from buildkit.base.errors import Failure, some
from buildkit.model import inputs


def stage(tree: Tree, name: str, component: Component) -> Staged:
    project = tree.project
    root = project.work.staging / name
    files.remove_tree(root)
    command = [project.toolchain.cmake, "--install", str(tree.folder), "--component", component.name]
    tree.events.log(f"$ {process.quote(command)}")
    # DESTDIR also catches a destination that is an absolute path.
    watched, start = access_times.start(project, tree.fingerprints), time.time()
    done = process.stream(command, tree.events.log, cwd=tree.folder, env=tree.env | {"DESTDIR": str(root)})
    used = {*access_times.with_left_out(watched.reads()), *tree.fingerprints.inputs_at(component.scripts)}
    read = (
        tree.fingerprints.take_after_step(used | access_times.named_variables(project, used), start)
        | tree.git_answers()
    )
    done.check("stage", "Correct the project's install() rule or script that this names.")

    package = project.package.replace(".", "/")
    prefix = project.config.install_prefix or package * project.preset.install_in_package
    staged, strays = {}, []
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        destination = os.path.relpath(path, f"{root}{cmake_presets.PREFIX}")
        if inside := files.relative_to(os.path.normpath(Path(prefix, destination)), package):
            staged[inside] = path
        else:
            strays.append((destination, path))
    if strays:
        outside = (
            f"{name} installs {some(destination for destination, _ in strays)} outside the package {package}/"
        )
        if not staged or any(elf.is_elf(path) for _, path in strays):
            hint = f'If CMake\'s destinations are meant to be inside it, set install_prefix = "{package}".'
            raise Failure("stage", outside, hint)
        tree.events.warn(f"{outside}: left out")
    if not staged:
        raise Failure("stage", f"{name} installs no file", "Check the project's install() rule for it.")
    _require_same_code(component, staged)
    for copied in filter(None, map(tree.fingerprints.input_at, component.copies)):
        paths = (
            tree.fingerprints.below(copied.path) if isinstance(copied, inputs.FolderNames) else [copied.path]
        )
        read |= tree.fingerprints.take(map(inputs.at, paths))
    return Staged(staged, read)


def _require_same_code(component: Component, staged: dict[str, Path]) -> None:
    """Installing rewrites RUNPATH, so a staged library is tied to the built one by its code."""
    built = {os.path.basename(path): Path(path) for path in component.targets.values() if path}
    for library in filter(elf.is_library, staged.values()):
        if library.name in built and elf.code_digest(library) != elf.code_digest(built[library.name]):
            hint = "Check the project's install() rules for one that replaces it."
            raise Failure(
                "stage", f"the {library.name} that CMake installs is not the one that was built", hint
            )

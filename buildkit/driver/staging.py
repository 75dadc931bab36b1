"""Has CMake install a target into an empty folder, so that only what this build made can be installed."""

import os
from pathlib import Path

from buildkit.base import files, process
from buildkit.base.errors import Failure, some
from buildkit.binary import elf
from buildkit.driver import cmake_presets
from buildkit.driver.file_api import Component
from buildkit.driver.tree import Tree


def stage(tree: Tree, name: str, component: Component) -> dict[str, Path]:
    """The staged files, by their path in the package."""
    project = tree.project
    root = project.work.staging / name
    files.remove_tree(root)
    command = [project.toolchain.cmake, "--install", str(tree.folder), "--component", component.name]
    tree.events.log(f"$ {process.quote(command)}")
    # DESTDIR also catches a destination that is an absolute path.
    process.stream(command, tree.events.log, env=tree.env | {"DESTDIR": str(root)}).check("stage")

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
    return staged


def require_same_code(tree: Tree, component: Component, libraries: list[Path]) -> None:
    """Installing rewrites RUNPATH, so a staged library is tied to the built one by its code."""
    built = {os.path.basename(path): Path(path) for path in component.targets.values() if path}
    for library in libraries:
        if library.name in built and elf.code_digest(library) != elf.code_digest(built[library.name]):
            hint = "Check the project's install() rules for one that replaces it."
            raise Failure(
                "stage", f"the {library.name} that CMake installs is not the one that was built", hint
            )

"""Has CMake install a target into an empty folder, so that only what this build made can be installed."""

import os
import time
from collections.abc import Collection
from pathlib import Path

from buildkit.backends.cmake import presets
from buildkit.backends.cmake.file_api import Component
from buildkit.backends.ninja import commands
from buildkit.backends.ninja.backend import Staged
from buildkit.backends.ninja.tree import Tree
from buildkit.base import elf, files, process
from buildkit.base.errors import Failure, some
from buildkit.model import inputs
from buildkit.model.inputs import Digested
from buildkit.model.project import Project


def in_wheel(project: Project, place: str) -> str:
    """The name in the wheel for a place, absolute or below the prefix. Outside the wheel, it is absolute."""
    place = os.path.normpath(os.path.join(presets.PREFIX, place))
    if (inside := files.relative_to(place, presets.PREFIX)) is not None:
        below = project.config.install_prefix or project.prefix * project.preset.install_in_package
        return os.path.normpath(os.path.join(below, inside))
    name = files.relative_to(place, project.work.overlay)
    if name and (path := project.path_from_checkout(name)):
        return project.in_wheel(path)
    roots = (project.python.site_packages, project.work.overlay / project.subfolder)
    return next(filter(None, (files.relative_to(place, root) for root in roots)), place)


def name_of_uninstalled(project: Project, library: str) -> str:
    """The name of a library that no rule installs: where CMake writes it, or where the installed wheel has it."""
    name, record = in_wheel(project, library), project.python.wheel_record
    if belongs(project, name) or not record:
        return name
    installed = (line.rsplit(",", 2)[0] for line in files.read_text(record).splitlines())
    listed = [path for path in installed if os.path.basename(path) == os.path.basename(library)]
    return listed[0] if len(listed) == 1 else name


def belongs(project: Project, name: str) -> bool:
    """Whether this file of the wheel is in one of the project's packages, or is a module of its own."""
    top = name.partition("/")[0] if "/" in name else name.partition(".")[0]
    is_in_package = bool(project.prefix) and name.startswith(f"{project.prefix}/")
    return is_in_package or top in project.python.top_level


def require_inside(project: Project, name: str, component: Component) -> None:
    """Refuses a library that would be installed outside the package, without waiting for its compile."""
    libraries = [in_wheel(project, place) for place in component.libraries if component.has_rules]
    if strays := [each for each in libraries if not belongs(project, each)]:
        raise _outside(name, strays, project)


def stage(tree: Tree, name: str, component: Component) -> Staged:
    project = tree.project
    root = project.work.staging / name
    files.remove_tree(root)
    if not component.has_rules:
        (library,) = component.libraries
        destination = name_of_uninstalled(project, library)
        (root / destination).parent.mkdir(parents=True)
        files.clone(Path(library).resolve(), root / destination)
        return Staged({project.path_from_wheel(destination): root / destination}, {})
    arguments = ["--install", str(tree.folder), "--component", component.name]
    read = install(tree, arguments, tree.folder, root, [component])

    staged, strays = {}, {}
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        destination = in_wheel(project, f"/{path.relative_to(root)}")
        if belongs(project, destination):
            staged[project.path_from_wheel(destination)] = path
        else:
            strays[destination] = path
    if strays:
        error = _outside(name, strays, project)
        if not staged or any(map(elf.is_elf, strays.values())):
            raise error
        tree.events.warn(f"{error.message}: left out")
    if not staged:
        raise Failure("stage", f"{name} installs no file", "Check the project's install() rule for it.")
    _require_same_code(component, staged)
    return Staged(staged, read)


def install(
    tree: Tree, arguments: list[str], folder: Path, root: Path | None, components: Collection[Component]
) -> Digested:
    """Runs `cmake --install` for these components, below `root` if there is one. Returns what it read."""
    command, fingerprints = [tree.project.toolchain.cmake, *arguments], tree.fingerprints
    tree.events.log(f"$ {process.quote(command)}")
    # DESTDIR also catches a destination that is an absolute path.
    env = tree.env | ({"DESTDIR": str(root)} if root else {})
    watched, start = commands.watch_reads(tree), time.time()
    done = process.stream(command, tree.events.log, cwd=folder, env=env)
    scripts = (path for component in components for path in component.scripts)
    used = {*commands.with_left_out(watched.reads()), *fingerprints.inputs_at(scripts)}
    used |= commands.named_variables(tree, used)
    read = fingerprints.take_after_step(used, start) | tree.git_answers()
    done.check("stage", "Correct the project's install() rule or script that this names.")
    for copied in fingerprints.inputs_at(path for component in components for path in component.copies):
        paths = fingerprints.below(copied.path) if isinstance(copied, inputs.FolderNames) else None
        read |= fingerprints.take(map(inputs.at, paths) if paths else [copied])
    return read


def _outside(name: str, destinations: Collection[str], project: Project) -> Failure:
    hint = f'If CMake\'s destinations are meant to be inside it, set install_prefix = "{project.prefix}".'
    if any(map(os.path.isabs, destinations)):
        hint = "Give install() a destination in the package: relative, or below the sources or site-packages."
    package = project.package.replace(".", "/")
    return Failure("stage", f"{name} installs {some(destinations)} outside the package {package}/", hint)


def _require_same_code(component: Component, staged: dict[str, Path]) -> None:
    """Checks that each staged library is the built one. It goes by the code, as installing rewrites RUNPATH."""
    built = {os.path.basename(path): Path(path) for path in component.targets.values() if path}
    for library in filter(elf.is_library, staged.values()):
        if library.name in built and elf.code_digest(library) != elf.code_digest(built[library.name]):
            message = f"the {library.name} that CMake installs is not the one that was built"
            raise Failure("stage", message, "Check the project's install() rules for one that replaces it.")

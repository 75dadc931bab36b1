"""A view: a private folder that holds the package as an install of some files would leave it.

A process that gets the view's variables imports that version, and so do its children.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit import probes
from buildkit.base import digests, files, mounts, stats
from buildkit.base.errors import Failure
from buildkit.install import bytecode, jit_caches
from buildkit.install.site import Site
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.store.builds import Store


class Imports(NamedTuple):
    """What the processes in a view did."""

    used_the_view: bool
    other_copies: list[str]


class View(NamedTuple):
    variables: dict[str, str]
    log: Path

    def imports(self) -> Imports:
        notes = [json.loads(line) for line in files.read_text(self.log).splitlines()]
        others = sorted({what for whose, what in notes if whose == "other"})
        return Imports(any(whose == "view" for whose, _ in notes), others)


def make(site: Site, given: Mapping[str, Path | None], libraries: Collection[str], folder: Path) -> View:
    """Makes a view with the `given` files of the package; None leaves one out. Those in `folder` are moved."""
    project, root = site.project, folder.resolve() / "view"
    tops = _tops(project, given)
    contents = {path: file for top in tops for path, file in _present(project, top)}
    # Without what the pinned build has changed, as an install would first undo that.
    originals = site.originals
    changes = {path: originals.checked_copy_of(path) for path in originals.digests.keys() - given.keys()}
    changes |= {rival: None for library in libraries for rival in site.rivals(library)}
    changes |= given
    for path, file in changes.items():
        for outdated in (path, *bytecode.cached_forms(path, project.python)):
            contents.pop(outdated, None)
        if file:
            contents[path] = str(file)

    def place(path: str) -> None:
        source, target = contents[path], f"{root}/{project.in_wheel(path)}"
        if files.relative_to(source, folder):
            os.rename(source, target)
        # Code finds its libraries and data by the real path of its own file, and a link would lead it out.
        elif path in changes or (path.endswith(".py") and os.path.exists(source)):
            shutil.copy2(source, target)
        else:
            os.symlink(source, target)

    # Code that is compiled at run time is kept for this version alone. An edit of a library does not change that.
    own = {
        path: digests.of_file(file) if file else None
        for path, file in changes.items()
        if path not in libraries
    }
    others = [
        (path, stats.signature(file))
        for path, file in contents.items()
        if path not in changes and "__pycache__" not in path
    ]
    version = digests.of_values(own, repr(sorted(others)))
    for parent in {os.path.dirname(project.in_wheel(path)) for path in contents}:
        (root / parent).mkdir(parents=True, exist_ok=True)
    stats.each(place, contents, remote=mounts.is_remote(project.installed))
    _link_neighbours(project, root, tops, changes)
    described = _described(project, root, tops, libraries)
    return described._replace(variables=described.variables | jit_caches.private(project, version))


def of_build(site: Site, store: Store, record: Record, folder: Path) -> View:
    given: dict[str, Path | None] = {}
    for number, (path, file) in enumerate(site.files_of(record).items()):
        given[path] = None
        if file and not store.objects.holds(file):
            message = f"the stored {path} of build {record.id} is damaged or gone"
            raise Failure("damaged", message, "Check out its sources, and run `buildkit rebuild`.")
        if file:
            copy = given[path] = Path(shutil.copyfile(store.objects.path(file.sha256), folder / str(number)))
            copy.chmod(0o755 if file.executable else 0o644)
    return make(site, given, record.libraries(), folder)


def _tops(project: Project, given: Collection[str]) -> list[str]:
    """The paths of the project's packages and top-level modules."""
    package = ["."] if project.prefix else []
    outside = (path for path in (*project.sources.values(), *given) if not package or path.startswith("../"))
    depth = project.prefix.count("/") + 1 if package else 0
    # Only as far down as the package itself lies, since other projects may share a namespace above that.
    parts = (project.in_wheel(path).split("/") for path in outside)
    names = ("/".join(each[: depth if each[0] == project.prefix.partition("/")[0] else 1]) for each in parts)
    return list(dict.fromkeys([*package, *map(project.path_from_wheel, names)]))


def _present(project: Project, top: str) -> Iterator[tuple[str, str]]:
    """Each path below `top`, with the file that Python reads for it now. The later of two wins."""
    places = [project.installed_at(top)]
    if project.editable and top in project.sources.values():
        places.append(project.checkout / project.in_checkout(top))
    for place in dict.fromkeys(places):
        if place.is_file():
            yield top, str(place)
        for parent, _, names in os.walk(place, followlinks=True):
            inside = os.path.normpath(os.path.join(top, os.path.relpath(parent, place)))
            yield from ((f"{inside}/{name}".removeprefix("./"), f"{parent}/{name}") for name in names)


def _link_neighbours(project: Project, root: Path, tops: list[str], changed: Collection[str]) -> None:
    """Links what lies beside the package, which a library may name by `$ORIGIN/..`."""
    for parent in {parent for top in tops for parent in Path(project.in_wheel(top)).parents}:
        real = project.installed_at(project.path_from_wheel(str(parent)))
        (root / parent).mkdir(parents=True, exist_ok=True)
        linked = {*os.listdir(root / parent), "__pycache__"}
        for name in set(os.listdir(real) if real.is_dir() else ()) - linked:
            if project.path_from_wheel(str(parent / name)) not in changed:
                (root / parent / name).symlink_to(real / name)


def _described(project: Project, root: Path, tops: list[str], libraries: Collection[str]) -> View:
    log = root.with_name("imports")
    log.touch()
    metadata = [str(root / project.in_wheel(top)) for top in tops if top.endswith(".dist-info")]
    code = (top for top in tops if not top.endswith(".dist-info"))
    modules = [project.module_at(top) if top != "." else project.package for top in code]
    copies = [os.path.realpath(project.installed_at(path)) for path in libraries]
    # A bare name would match another project's file: torch has a `_C` too.
    copies += (f"/{name}" for name in map(project.in_wheel, libraries) if "/" in name)
    description = {"root": str(root), "modules": modules, "other_copies": copies, "log": str(log)}
    description["metadata"] = metadata
    search = [str(Path(probes.__file__).with_name("view")), project.service_env.get("PYTHONPATH")]
    python_path = os.pathsep.join(filter(None, search))
    return View({"BUILDKIT_VIEW": json.dumps(description), "PYTHONPATH": python_path}, log)

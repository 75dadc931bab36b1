"""Unpacks the wheel that a project's build has made, and traces each of its files to where it came from."""

import os
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.ninja.tree import Tree
from buildkit.backends.wheel.run import Answer
from buildkit.base import digests, files
from buildkit.base.errors import UsageError
from buildkit.install.originals import Wheel

_IMPORTABLE_DATA = re.compile(r"^[^/]+\.data/(purelib|platlib)/")
_NOT_IMPORTABLE = re.compile(r"[^/]+\.(data|dist-info)/|/|(.*/)?\.\./")
_ENTRY_POINTS = "entry_points.txt"


class Entry(NamedTuple):
    """A file of the wheel."""

    file: Path
    digest: str
    # The file that it is a copy of; empty if that is not known.
    origin: str


def unpack(tree: Tree, answer: Answer) -> dict[str, Entry]:
    """What pip would put in site-packages, by name. Of the metadata, only entry points that have changed."""
    wheel = next((tree.work.script / "wheels").glob("*.whl"), None)
    assert wheel
    root, entries, points = tree.work.wheel, {}, b""
    by_name: dict[str, list[str]] = {}
    for path in answer.packed:
        by_name.setdefault(os.path.basename(path), []).append(path)
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            name = _IMPORTABLE_DATA.sub("", member.filename)
            if re.fullmatch(rf"[^/]+\.dist-info/{_ENTRY_POINTS}", name):
                points = archive.read(member)
            elif not (member.is_dir() or _NOT_IMPORTABLE.match(name)):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, open(root / name, "wb") as target:
                    digest = digests.copy(source, target)
                (root / name).chmod(0o755 if member.external_attr >> 16 & 0o100 else 0o644)
                namesakes = by_name.get(os.path.basename(name), ())
                packed = [path for path in namesakes if path.endswith(f"/{name}")]
                origin = answer.packed[packed[0]] if len(packed) == 1 else ""
                entries[name] = Entry(root / name, digest, origin)
    wheel.unlink()
    return entries | _entry_points(tree, points, root)


def copies_of_the_checkout(tree: Tree, entries: dict[str, Entry]) -> dict[str, str]:
    """The wheel's files that are the checkout's own, unchanged: each name with its path there."""
    overlay, known = tree.work.overlay, tree.fingerprints.snapshot.files
    paths = {name: files.relative_to(entry.origin, overlay) or "" for name, entry in entries.items()}
    own = {name: path for name, path in paths.items() if path in known}
    return {name: path for name, path in own.items() if known[path].digest == entries[name].digest}


def _entry_points(tree: Tree, wanted: bytes, root: Path) -> dict[str, Entry]:
    """The wheel's entry points, if they differ, as a file of the installed metadata, whichever version that is."""
    project = tree.project
    if not project.python.wheel_record:
        return {}
    installed = Path(project.python.wheel_record).with_name(_ENTRY_POINTS)
    if project.editable:
        if wanted.split() != (installed.read_bytes().split() if installed.exists() else []):
            message = "the project's entry points are not those of its editable install"
            raise UsageError("editable", message, "Run `pip install --no-build-isolation -e .` again.")
        return {}
    name, pips = f"{installed.parent.name}/{_ENTRY_POINTS}", Wheel.read(project, tree.digests)
    files.write(root / name, wanted)
    path = project.path_from_wheel(name)
    if pips.wrote(path, root / name) or not (wanted or pips.lists(path)):
        return {}
    return {name: Entry(root / name, digests.of_bytes(wanted), "")}

"""Where builds A and B differ: in the package's files, in their libraries, and in the lines of their sources."""

import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from buildkit.base.digests import ABSENT
from buildkit.binary import host
from buildkit.model import inputs
from buildkit.model.inputs import FileContent
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.session import Session
from buildkit.source import git
from buildkit.tune.subject import Place, Subject

_FILE = re.compile(r"^diff --git a/(.*) b/\1$", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d+)\S* \+\S+ @@.*\n", re.MULTILINE)


def edited_files(a: Subject, b: Subject) -> set[str]:
    """The package's files that differ, but for libraries and what they are compiled from."""
    differing = {path for path, _ in a.package.items() ^ b.package.items()}
    sources = {path for path in differing if _is_compiled(b if path in b.package else a, path)}
    others = {path for path, _ in a.digests.items() ^ b.digests.items()} - {*a.libraries, *b.libraries}
    return (differing - sources) | others


def _is_compiled(subject: Subject, path: str) -> bool:
    """Whether the libraries are compiled from a changed file of the package, and not just from one of its name."""
    if not path.endswith(SOURCE_SUFFIXES):
        return False
    digest = subject.package[path] or ABSENT
    alike = inputs.checkout_files(each for each, found in subject.read.items() if found == digest)
    return any(each.endswith(path) for each in alike)


def edited_libraries(a: Subject, b: Subject) -> list[str]:
    return [path for path in b.libraries if a.digests.get(path) != b.digests[path]]


def new_host_code(a: Subject, b: Subject) -> dict[str, Path]:
    """B's libraries that differ from A's in more than device code, by `host.digest`."""
    found = {host.digest(b.files[path]): path for path in edited_libraries(a, b) if path in a.libraries}
    return {digest: b.files[path] for digest, path in found.items() if digest != host.digest(a.files[path])}


def edited_places(session: Session, a: Subject, b: Subject) -> list[Place]:
    """Where the sources that either build has read differ, as far as git can tell."""
    if b.places is not None:
        return b.places
    differing = {each for each, _ in a.read.items() ^ b.read.items()}
    read = inputs.checkout_files(differing)
    with tempfile.TemporaryDirectory() as scratch:
        versions = [each.sources(Path(scratch)) for each in (a, b)]
        try:
            repository = git.open_repository(session.project.checkout, session.digests)
            patch = repository.between(list(filter(None, versions)), scratch) if all(versions) else ""
        except git.Unusable:
            patch = ""
    _, *files = _FILE.split(patch)
    texts = (text for path, text in zip(files[::2], files[1::2], strict=True) if path in read)
    places = [place for text in texts for place in _places_in(text)]
    others = [each for each in differing if isinstance(each, inputs.Setting | inputs.Variable | FileContent)]
    # A changed setting is one more place. It moves no line.
    return [*places, Place(0, 0, [])] if len(others) > len(read) else places


def _places_in(patch: str) -> Iterator[Place]:
    shift = 0
    _, *hunks = _HUNK.split(patch)
    for line, body in zip(map(int, hunks[::2]), hunks[1::2], strict=True):
        for is_changed, run in itertools.groupby(body.splitlines(), lambda each: each.startswith(("+", "-"))):
            lines = list(run)
            if is_changed:
                shift += sum(1 if each.startswith("+") else -1 for each in lines)
                yield Place(line, shift, lines)
            line += sum(not each.startswith(("+", "\\")) for each in lines)

"""The code that an edit has changed, and whether it has run in a call that was judged."""

import functools
import itertools
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base.errors import BuildkitError, some
from buildkit.binary import changes, device, kernels, names
from buildkit.binary.host import HostCode
from buildkit.binary.names import demangle, signature
from buildkit.model import inputs
from buildkit.model.inputs import FileContent
from buildkit.model.kernel import Kernel
from buildkit.model.replay import Launched
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.source import git
from buildkit.tune.subject import Subject

# MERGED Where the sources of two builds differ, as far as git can tell.


_FILE = re.compile(r"^diff --git a/(.*) b/\1$", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d+)\S* \+\S+ @@.*\n", re.MULTILINE)
# No source is longer, and so no larger number is a line's.
_MOST_LINES = 100_000


class Place(NamedTuple):
    """A run of changed lines."""

    line: int
    # How far it moves the lines below it, together with the places above it.
    shift: int
    lines: list[str]


class SourceEdit(NamedTuple):
    places: list[Place]

    def is_moved(self, before: int, after: int) -> bool:
        return any(
            place.line <= before < _MOST_LINES and after - before == place.shift for place in self.places
        )

    def is_one_place(self) -> bool:
        """If so, all changed code comes from that place. A line that is not indented may start another function."""
        if len(self.places) != 1:
            return False
        lines = self.places[0].lines
        is_one_line = all(sum(line.startswith(sign) for line in lines) <= 1 for sign in "+-")
        return is_one_line or not any(line[1:2].strip() for line in lines)


def _parse_edit(patch: str, read: Collection[str]) -> SourceEdit:
    """Only the files that either build has `read` count."""
    places = []
    _, *files = _FILE.split(patch)
    for path, text in zip(files[::2], files[1::2], strict=True):
        shift = 0
        _, *hunks = _HUNK.split(text if path in read else "")
        for start, body in zip(hunks[::2], hunks[1::2], strict=True):
            line = int(start)
            for is_changed, run in itertools.groupby(
                body.splitlines(), lambda each: each.startswith(("+", "-"))
            ):
                lines = list(run)
                if is_changed:
                    shift += sum(1 if each.startswith("+") else -1 for each in lines)
                    places.append(Place(line, shift, lines))
                line += sum(not each.startswith(("+", "\\")) for each in lines)
    return SourceEdit(places)


# MERGED Finds the kernels that a call launched in the binaries of two builds.


class KernelIndex:
    """A binary is read once, however many builds and replays have it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._code: dict[str, device.DeviceCode] = {}
        self._by_name: dict[str, dict[str, list[Kernel]]] = {}

    def launched(self, a: Subject, b: Subject, names: Sequence[str]) -> list[Launched]:
        """`names` are the profiler's. Those of other libraries are left out."""
        rows = []
        for name in dict.fromkeys(map(signature, demangle(names))):
            before, after = (self._find(subject, name) for subject in (a, b))
            changes = {change.after: change for change in kernels.diff(before, after)}
            for kernel in dict.fromkeys(after):
                moved = kernels.figures(changes[kernel]) if kernel in changes else ""
                figures = (kernel.registers, kernel.spills, kernel.scratch, kernel.lds)
                rows.append(Launched(name, kernel.arch, kernel in changes, *figures, moved))
        return rows

    def device_code(self, subject: Subject, path: str) -> device.DeviceCode:
        if (digest := subject.digests[path]) not in self._code:
            self._code[digest] = device.read(subject.files[path], self._cache)
        return self._code[digest]

    def _find(self, subject: Subject, name: str) -> list[Kernel]:
        found: list[Kernel] = []
        for path in subject.libraries:
            if (digest := subject.digests[path]) not in self._by_name:
                listed = self.device_code(subject, path).kernels
                by_name = self._by_name[digest] = {}
                for kernel, plain in zip(listed, demangle(each.name for each in listed), strict=True):
                    by_name.setdefault(key_of(plain), []).append(kernel)
            found += self._by_name[digest].get(key_of(name), [])
        return found


def key_of(demangled: str) -> str:
    """Demanglers differ in their spaces."""
    return signature(demangled).replace(" ", "")


class Site(NamedTuple):
    """The start of a host function."""

    # By its path in the package.
    library: str
    address: int


class Ran(NamedTuple):
    """What of the changed code has run."""

    sites: set[Site]
    kernels: set[str]

    def __bool__(self) -> bool:
        return bool(self.sites or self.kernels)


class Reach:
    """Changed code goes by its *family*: a function or a kernel of the source, with all its instances."""

    def __init__(self) -> None:
        # Each build's functions that the other has no equal of; and B's edited ones, each with its family.
        self.sites: dict[str, list[Site]] = {"a": [], "b": []}
        self._functions: dict[Site, str] = {}
        # The changed kernels for this card, by the profiler's names, and the families of all edited ones.
        self.kernels: dict[str, str] = {}
        self._unrun: set[str] = set()
        self._has_run = False
        # Changes that cannot be followed into a call, in words; and whether any call may depend on one.
        self.unfollowed: list[str] = []
        self.is_everywhere = False
        self.is_one_place = False

    def add_host(self, library: str, found: changes.HostChanges) -> None:
        self.sites["a"] += (Site(library, each.address) for each in found.before)
        self.sites["b"] += (Site(library, each.address) for each in found.after)
        for function, family in zip(found.edited, changes.families(found.edited), strict=True):
            self._functions[Site(library, function.address)] = family
            self._unrun.add(family)

    def add_kernels(self, found: list[kernels.KernelChange], archs: Collection[str]) -> None:
        """`archs` are those of the code that the card runs."""
        for change, name in zip(found, names.demangle(each.kernel.name for each in found), strict=True):
            if change.kernel.arch in archs:
                self.kernels[key_of(name)] = names.family(name)
            if change.before and change.after:
                self._unrun.add(names.family(name))

    def cannot_follow(self, what: str) -> None:
        self.unfollowed.append(what)
        self.is_everywhere = True

    @property
    def replays_all(self) -> bool:
        return self.is_everywhere or not (self._functions or self.kernels or self.unfollowed)

    def among(self, launched: Iterable[str]) -> set[str]:
        """Those of the profiler's names that are of changed kernels."""
        return self.kernels.keys() & set(map(key_of, names.demangle(launched)))

    def note_loading(self, sites: set[Site]) -> None:
        """What runs as a library is loaded needs no call, and may change any."""
        loaded = {self._functions[site] for site in sites if site in self._functions}
        self.is_everywhere |= bool(loaded)
        self._unrun -= loaded

    def note_judged(self, ran: Ran) -> None:
        families = {self._functions[site] for site in ran.sites if site in self._functions}
        families |= {self.kernels[name] for name in ran.kernels}
        self._has_run |= bool(families)
        self._unrun -= families

    def why_unproven(self, *, is_chosen: bool) -> str:
        """If the ops are `is_chosen` by the user, the verdict is about those alone."""
        if self.unfollowed and not is_chosen:
            return self.unfollowed[0]
        if self._unrun and not (self._has_run and (self.is_one_place or is_chosen)):
            return f"the edit changes {some(sorted(self._unrun), 3)}, which no judged call has run"
        return ""


def find(session: Session, a: Subject, b: Subject, index: KernelIndex, card: str) -> Reach:
    """`card` is the arch of the device that replays."""
    reach = Reach()
    edited = {path for path, _ in a.package.items() ^ b.package.items() if not path.endswith(SOURCE_SUFFIXES)}
    edited |= {path for path, _ in a.digests.items() ^ b.digests.items()} - {*a.libraries, *b.libraries}
    if edited:
        reach.unfollowed.append(
            f"the edit changes {some(sorted(edited), 3)}, which a replay of ops does not run"
        )
    differing = [path for path in b.libraries if a.digests.get(path) != b.digests[path]]
    edit = _source_edit(session, a, b) if differing else SourceEdit([])
    reach.is_one_place = edit.is_one_place() and not edited
    for path in differing:
        if path not in a.libraries:
            reach.cannot_follow(f"{a.name} has no {path} to compare with")
            continue
        old, new = index.device_code(a, path), index.device_code(b, path)
        if reason := old.unreadable or new.unreadable:
            reach.cannot_follow(f"which kernels of {path} have changed is not known: {reason}")
        archs = _run_by(card, new.archs)
        reach.add_kernels(kernels.diff(old.kernels, new.kernels), archs)
        reach.is_everywhere |= any(each.arch in archs for each in set(old.extras) ^ set(new.extras))
        try:
            first, second = (_host_code(each.files[path], each.digests[path]) for each in (a, b))
            reach.add_host(path, changes.between(first, second, edit.is_moved))
        except BuildkitError as error:
            reach.cannot_follow(f"which functions of {path} have changed is not known: {error.message}")
    return reach


def _run_by(card: str, archs: Collection[str]) -> Collection[str]:
    own = [arch for arch in archs if arch.rstrip("af") == card.rstrip("af")]
    return own or archs


@functools.lru_cache(4)
def _host_code(file: Path, _digest: str) -> HostCode:
    return changes.read(file)


def _source_edit(session: Session, a: Subject, b: Subject) -> SourceEdit:
    differing = {each for each, _ in a.read.items() ^ b.read.items()}
    read = inputs.checkout_files(differing)
    with tempfile.TemporaryDirectory() as scratch:
        versions = [each.sources(Path(scratch)) for each in (a, b)]
        try:
            repository = git.open_repository(session.project.checkout, session.digests)
            patch = repository.between(list(filter(None, versions)), scratch) if all(versions) else ""
        except git.Unusable:
            patch = ""
    edit = _parse_edit(patch, read)
    others = [each for each in differing if isinstance(each, inputs.Setting | inputs.Variable | FileContent)]
    # A changed setting is one more place. It moves no line.
    return SourceEdit([*edit.places, *[Place(0, 0, [])] * (len(others) > len(read))])

"""The code that an edit has changed, and whether it has run in a call that was judged."""

import contextlib
import functools
import itertools
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from buildkit.base.digests import ABSENT
from buildkit.base.errors import BuildkitError, some
from buildkit.binary import changes, device, host, kernels, names
from buildkit.binary.fatbin import Image
from buildkit.binary.host import HostCode
from buildkit.model import inputs
from buildkit.model.inputs import FileContent
from buildkit.model.kernel import Kernel
from buildkit.model.replay import Launched
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.source import git
from buildkit.tune.subject import Place, Subject

_FILE = re.compile(r"^diff --git a/(.*) b/\1$", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d+)\S* \+\S+ @@.*\n", re.MULTILINE)
# No source is longer, and so no larger number is a line's.
_MOST_LINES = 100_000
_MOST_HOSTS = 4


class Site(NamedTuple):
    """The start of a host function."""

    # By its path in the package.
    library: str
    address: int


# The changed code that has run: host functions, and kernels by the profiler's names.
Ran = set[Site | str]


class Reach:
    """The changed code, by *family*: a function or a kernel of the source, with all its instances."""

    def __init__(self) -> None:
        # Each build's functions that the other has no equal of.
        self.sites: dict[str, list[Site]] = {"a": [], "b": []}
        # The family of each of B's edited functions, and of each changed kernel for this card.
        self._families: dict[Site | str, str] = {}
        self.has_kernels = False
        # The edited families that have not run, and whether any has.
        self._unrun: set[str] = set()
        self._has_run = False
        # Changes that cannot be followed into a call, in words; and whether any call may depend on one.
        self.unfollowed: list[str] = []
        self.is_everywhere = False
        self.is_one_place: Callable[[], bool] = lambda: False
        # The symbols of the instances that B has left out, by their keys.
        self.left_out: dict[str, set[str]] = {}

    def add_host(self, library: str, found: changes.HostChanges) -> None:
        self.sites["a"] += (Site(library, each.address) for each in found.before)
        self.sites["b"] += (Site(library, each.address) for each in found.after)
        for function, family in zip(found.edited, changes.families(found.edited), strict=True):
            self._families[Site(library, function.address)] = family
            self._unrun.add(family)

    def add_kernels(self, found: list[kernels.KernelChange], archs: Collection[str]) -> None:
        """Notes changed kernels. `archs` are those of the code that the card runs."""
        for change, name in zip(found, names.keys(each.kernel.name for each in found), strict=True):
            if change.kernel.arch in archs:
                self._families[name] = names.family(name)
                self.has_kernels = True
            if change.before and change.after:
                self._unrun.add(names.family(name))

    def cannot_follow(self, what: str) -> None:
        self.unfollowed.append(what)
        self.is_everywhere = True

    @property
    def replays_all(self) -> bool:
        return self.is_everywhere or not (self._families or self.unfollowed)

    def among(self, launched: Iterable[str]) -> set[str]:
        """Those of the profiler's names that are of changed kernels."""
        return {key for key in names.keys(launched) if key in self._families}

    def left_out_among(self, launched: Iterable[str]) -> set[str]:
        """The symbols of those of the profiler's kernels that B has left out."""
        return {symbol for key in names.keys(launched) for symbol in self.left_out.get(key, ())}

    @property
    def has_changes(self) -> bool:
        return bool(self._families)

    def note_loading(self, sites: set[Site]) -> None:
        """Notes what has run as a library was loaded. That needs no call, and may change any."""
        loaded = {self._families[site] for site in sites if site in self._families}
        self.is_everywhere |= bool(loaded)
        self._unrun -= loaded

    def note_judged(self, ran: Ran) -> None:
        families = {self._families[each] for each in ran if each in self._families}
        self._has_run |= bool(families)
        self._unrun -= families

    def why_unproven(self, *, is_chosen: bool) -> str:
        """What the judged calls leave open. If the ops are chosen by the user, the verdict is about those alone."""
        if self.unfollowed and not is_chosen:
            return self.unfollowed[0]
        if self._unrun and not (self._has_run and (is_chosen or self.is_one_place())):
            return f"the edit changes {some(sorted(self._unrun), 3)}, which no judged call has run"
        return ""


class KernelIndex:
    """The kernels in builds' binaries. A binary is read once, however many builds and replays have it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # By the library's digest.
        self.known: dict[str, device.DeviceCode] = {}
        self.hosts: dict[str, HostCode] = {}
        self._alike: dict[tuple[str, str], changes.HostChanges] = {}
        self._by_name: dict[str, dict[str, list[Kernel]]] = {}

    def launched(self, a: Subject, b: Subject, profiled: Sequence[str]) -> list[Launched]:
        """B's kernels among those that the profiler names, and how each differs from A's."""
        rows: list[Launched] = []
        for name in dict.fromkeys(map(names.signature, names.demangle(profiled))):
            rows += as_launched(self.find(a, name), self.find(b, name), name)
        return rows

    def device_code(self, subject: Subject, path: str) -> device.DeviceCode:
        digest = subject.digests[path]
        if digest not in self.known:
            self.known[digest] = device.read(subject.files[path], self._cache)
        return self.known[digest]

    def host_changes(self, a: Path, b: Path, is_moved: changes.MovedLine) -> changes.HostChanges:
        """Reading a host's code takes a second, and an edit of a kernel mostly leaves it as it was."""
        pair = host.digest(a), host.digest(b)
        if pair[0] == pair[1]:
            return changes.HostChanges([], [], [])
        found = self._alike.get(pair) or changes.between(self.host_code(a), self.host_code(b), is_moved)
        if not any(found):
            self._alike[pair] = found
        return found

    def host_code(self, file: Path) -> HostCode:
        digest = host.digest(file)
        self.hosts[digest] = self.hosts.pop(digest) if digest in self.hosts else host.read(file)
        self.hosts = dict(list(self.hosts.items())[-_MOST_HOSTS:])
        return self.hosts[digest]

    def of(self, subject: Subject) -> list[Kernel]:
        return [kernel for path in subject.libraries for kernel in self.device_code(subject, path).kernels]

    def find(self, subject: Subject, name: str) -> list[Kernel]:
        """The kernels that the profiler calls so."""
        found: list[Kernel] = []
        for path in subject.libraries:
            digest = subject.digests[path]
            if digest not in self._by_name:
                listed = self.device_code(subject, path).kernels
                by_name = self._by_name[digest] = {}
                for kernel, key in zip(listed, names.keys(each.name for each in listed), strict=True):
                    by_name.setdefault(key, []).append(kernel)
            found += self._by_name[digest].get(names.keys([name])[0], [])
        return found


def as_launched(before: list[Kernel], after: list[Kernel], name: str = "") -> list[Launched]:
    changed, rows = {change.after: change for change in kernels.diff(before, after)}, []
    for kernel in dict.fromkeys(after):
        moved = kernels.figures(changed[kernel]) if kernel in changed else ""
        figures = (kernel.registers, kernel.spills, kernel.scratch, kernel.lds)
        rows.append(Launched(name or kernel.name, kernel.arch, kernel in changed, *figures, moved))
    return rows


def compiled_at_run_time(binaries: Iterable[tuple[str, str, int]]) -> list[Kernel]:
    """The kernels in the files that a worker has saved of Triton's. Their shared memory is given at the launch."""
    found = []
    for path, arch, shared in binaries:
        with contextlib.suppress(BuildkitError, OSError):
            listed, _ = device.read_image(Image(arch, memoryview(Path(path).read_bytes())))
            found += [replace(kernel, lds=(kernel.lds or 0) + shared) for kernel in listed]
    return found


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


def new_host_code(a: Subject, b: Subject) -> dict[str, Path]:
    """B's libraries that differ from A's in more than device code, by `host.digest`."""
    changed = [path for path in b.libraries if path in a.libraries and a.digests[path] != b.digests[path]]
    found = {host.digest(b.files[path]): path for path in changed}
    return {digest: b.files[path] for digest, path in found.items() if digest != host.digest(a.files[path])}


def find(
    session: Session, a: Subject, b: Subject, index: KernelIndex, card: str, *, follows_files: bool
) -> Reach:
    """What has changed from A to B. `card` is the arch of the device that replays.

    Only a replay of functions `follows_files`: it runs the package's Python code.
    """
    reach = Reach()
    index.hosts |= b.hosts
    edited = edited_files(a, b)
    if session.project.editable and not (a.baseline and b.baseline) and a.package_digest != b.package_digest:
        reach.unfollowed.append(
            f"the package's files have changed, and without git those of {a.name} are not known"
        )
    if edited and not follows_files:
        listed = some(sorted(edited), 3)
        reach.unfollowed.append(
            f"the edit changes {listed}, which no recorded op runs: record a function that uses it"
        )
    differing = [path for path in b.libraries if a.digests.get(path) != b.digests[path]]
    # Asking git takes a fifth of a second, and most edits of a kernel need no answer.
    places = functools.cache(lambda: edited_places(session, a, b) if differing else [])
    reach.is_one_place = lambda: not edited and len(places()) == 1 and places()[0].is_in_one_function()
    # Each library is read while git works. An error comes up again below.
    with contextlib.suppress(BuildkitError), ThreadPoolExecutor(1) as pool:
        for digest, file in new_host_code(a, b).items():
            if digest not in index.hosts:
                pool.submit(index.host_code, file)
                places()

    left_out, changed = sorted(b.left_out), set[str]()
    for symbol, key in zip(left_out, names.keys(left_out), strict=True):
        reach.left_out.setdefault(key, set()).add(symbol)

    lags = {0, *(lag for part in b.parts for lag in part.line_lags)}

    def is_moved(before: int, after: int) -> bool:
        shifts = [0, *(place.shift for place in places() if place.line <= before)]
        return before < _MOST_LINES and any(after - before - shift in lags for shift in shifts)

    for path in differing:
        if path not in a.libraries:
            reach.cannot_follow(f"{a.name} has no {path} to compare with")
            continue
        old, new = index.device_code(a, path), index.device_code(b, path)
        if reason := old.unreadable or new.unreadable:
            reach.cannot_follow(f"which kernels of {path} have changed is not known: {reason}")
        archs = [arch for arch in new.archs if arch.rstrip("af") == card.rstrip("af")] or new.archs
        found = kernels.diff(*kernels.without(left_out, old.kernels, new.kernels))
        reach.add_kernels(found, archs)
        changed |= {change.kernel.name for change in found}
        # What only the instances that were left out use is gone with them.
        extras = set(new.extras) - set(old.extras) if left_out else set(old.extras) ^ set(new.extras)
        reach.is_everywhere |= any(each.arch in archs for each in extras)
        try:
            reach.add_host(path, index.host_changes(a.files[path], b.files[path], is_moved))
        except BuildkitError as error:
            reach.cannot_follow(f"which functions of {path} have changed is not known: {error.message}")
    # Leaving instances out can move the constants that a source's kernels share, and so change them all.
    if any(part.left_out and part.compiled and changed.issuperset(part.compiled) for part in b.parts):
        reach.is_one_place = lambda: False
    return reach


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

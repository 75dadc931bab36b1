"""The code that an edit has changed, and whether it has run in a call that was judged."""

import functools
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from buildkit.base.errors import BuildkitError, some
from buildkit.binary import changes, kernels, names
from buildkit.binary.host import HostCode
from buildkit.model import inputs
from buildkit.model.inputs import FileContent
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.session import Session
from buildkit.source import git
from buildkit.tune import source_edit
from buildkit.tune.launched import KernelIndex, key_of
from buildkit.tune.source_edit import SourceEdit
from buildkit.tune.subject import Subject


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
    edit = source_edit.parse(patch, read)
    others = [each for each in differing if isinstance(each, inputs.Setting | inputs.Variable | FileContent)]
    # A changed setting is one more place. It moves no line.
    return SourceEdit([*edit.places, *[source_edit.Place(0, 0, [])] * (len(others) > len(read))])

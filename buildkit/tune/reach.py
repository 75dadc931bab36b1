"""The code that an edit has changed, and whether it has run in a call that was judged."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from buildkit.base.errors import BuildkitError, some
from buildkit.binary import changes, kernels, names
from buildkit.session import Session
from buildkit.tune.differences import edited_files, edited_libraries, edited_places, new_host_code
from buildkit.tune.kernel_index import KernelIndex
from buildkit.tune.subject import Subject

# No source is longer, and so no larger number is a line's.
_MOST_LINES = 100_000


class Site(NamedTuple):
    """The start of a host function."""

    # By its path in the package.
    library: str
    address: int


# The changed code that has run: host functions, and kernels by the profiler's names.
Ran = set[Site | str]


class Reach:
    """The changed code, by *family*: a function or a kernel of the source, with all its instances."""

    def __init__(self, left_out: Sequence[str] = ()) -> None:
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
        for symbol, key in zip(left_out, names.keys(left_out), strict=True):
            self.left_out.setdefault(key, set()).add(symbol)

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


def find(
    session: Session, a: Subject, b: Subject, index: KernelIndex, card: str, *, follows_files: bool
) -> Reach:
    """What has changed from A to B. `card` is the arch of the device that replays.

    Only a replay of functions `follows_files`: it runs the package's Python code.
    """
    left_out = sorted(b.left_out)
    reach = Reach(left_out)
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
    differing = edited_libraries(a, b)
    # Asking git takes a fifth of a second, and most edits of a kernel need no answer.
    places = functools.cache(lambda: edited_places(session, a, b) if differing else [])
    reach.is_one_place = lambda: not edited and len(places()) == 1 and places()[0].is_in_one_function()
    # Each library is read while git works. An error comes up again below.
    with contextlib.suppress(BuildkitError), ThreadPoolExecutor(1) as pool:
        for digest, file in new_host_code(a, b).items():
            if digest not in index.hosts:
                pool.submit(index.host_code, file)
                places()

    changed: set[str] = set()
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

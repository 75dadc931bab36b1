"""Drafts for a replay: they hold only the kernel instances that its calls launch, and grow when that is too few."""

import operator
from collections.abc import Iterable
from pathlib import Path

from buildkit.base import digests
from buildkit.binary import names
from buildkit.model.draft import Instances
from buildkit.model.record import Record
from buildkit.rebuild import pipeline
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.pipeline import Draft
from buildkit.session import Session
from buildkit.shim.cache import Cache
from buildkit.tune import calls, subject
from buildkit.tune.judge import Incomplete
from buildkit.tune.replay import Replayer

# Each draft compiles what the last one lacked. Symbols that change with every compile would never let that end.
_MOST_DRAFTS = 3


class Drafter:
    """Makes drafts to be held against one build. Which instances they need is only a guess, and is remembered."""

    def __init__(self, session: Session, baseline: Record, replayer: Replayer, parking: str = "") -> None:
        self._parking = parking
        self._cache, options = Cache(str(session.project.work.cache)), replayer.options
        recording = calls.require(session, baseline, options.calls).recording
        recorded = recording.created if recording else None
        a = subject.of_build(session, baseline)
        self._key = digests.of_values(
            "launched", a.digests, recorded, options.calls, options.ops, options.device
        )

        def first_guess() -> list[list[str]]:
            kernels = [each.name for each in replayer.kernels.of(a)]
            launched = replayer.rehearse(session, baseline, launchers=False) if kernels else set()
            return [sorted(launched), sorted(_one_of_each_family(launched, kernels) if launched else ())]

        # Empty if the profiler names no kernel. Nothing can be left out then, as its launch would not show.
        self._launched, others = self._cache.remember(self._key, first_guess)
        self._symbols = {*self._launched, *others}

    @property
    def instances(self) -> Instances:
        return Instances(frozenset(self._symbols), launched=frozenset(self._launched), parking=self._parking)

    @property
    def launches_kernels(self) -> bool:
        return bool(self._symbols)

    def draft(self, run: Rebuilding, folder: Path, *, whole: bool = False) -> Draft:
        for _ in range(_MOST_DRAFTS if self._symbols and not whole else 0):
            options = run.options._replace(instances=self.instances)
            draft = pipeline.draft(run._replace(options=options), folder)
            if not (lacking := self._lacking(draft)):
                return draft
            self._add(lacking)
        return pipeline.draft(run, folder)

    def learn(self, session: Session, lack: Incomplete) -> bool:
        """Takes note of what a replay has missed in a draft. Returns whether the next must be whole."""
        is_whole = lack.symbols <= self._symbols
        session.events.say("again", f"{lack.reason}: compiling {'all instances' if is_whole else 'that too'}")
        self._add(lack.symbols)
        return is_whole

    def learn_from(self, other: "Drafter") -> None:
        self._symbols = self._symbols | other._symbols

    def _add(self, symbols: set[str]) -> None:
        self._symbols = self._symbols | symbols
        self._cache.set_fact(self._key, [self._launched, sorted(self._symbols)])

    def _lacking(self, draft: Draft) -> set[str]:
        """What has taken the place of needed instances that are gone, and one instance of each new family."""
        left_out = draft.left_out()
        present = {each.name for checked in draft.built.values() for each in checked.kernels}
        successors = _most_alike(self._symbols - present, present) & left_out if left_out else set()
        return successors | _one_of_each_family((present - left_out) | successors, left_out)


def _most_alike(gone: set[str], present: set[str]) -> set[str]:
    """For each instance that is gone, the one of its family that shares most template arguments with it."""
    families = set(map(names.family, gone))
    symbols = sorted(each for each in gone | present if names.family(each) in families)
    arguments = {symbol: key.split(",") for symbol, key in zip(symbols, names.keys(symbols), strict=True)}
    found = set()
    for old in gone:
        kin = (each for each in symbols if each in present and names.family(each) == names.family(old))
        likeness = {each: sum(map(operator.eq, arguments[each], arguments[old])) for each in kin}
        if likeness:
            found.add(max(likeness, key=likeness.__getitem__))
    return found


def _one_of_each_family(chosen: Iterable[str], others: Iterable[str]) -> set[str]:
    """An instance of each kernel that has no chosen one. It shows an edit of code that no call runs."""
    known = set(map(names.family, chosen))
    firsts = {names.family(symbol): symbol for symbol in sorted(others, reverse=True)}
    return {symbol for family, symbol in firsts.items() if family not in known}

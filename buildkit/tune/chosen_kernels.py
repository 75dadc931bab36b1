"""`try --kernel`: drafts only the kernel instances that a pattern names, and sets them beside a build's."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildkit.base.errors import UsageError
from buildkit.binary import names
from buildkit.binary.kernels import KernelChange
from buildkit.builds import kernels
from buildkit.model.draft import DraftedTarget, Instances, TrialReport
from buildkit.model.kernel import Kernel
from buildkit.model.record import Record
from buildkit.rebuild import pipeline, report
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.pipeline import DeviceDraft
from buildkit.session import Session

_NEAREST = 5


class _Matcher:
    """Finds the kernels that some globs name: by their whole names, their instances or their families."""

    def __init__(self, patterns: Sequence[str], session: Session) -> None:
        self._patterns, self._session = [each.replace(" ", "") for each in patterns], session
        self._demangled: dict[str, str] = {}
        self._matching: set[str] = set()

    def kernels_in(self, paths: Iterable[Path]) -> list[Kernel]:
        found = [each for path in paths for each in kernels.read(self._session, path, "the draft")]
        symbols = list({each.name for each in found} - self._demangled.keys())
        self._demangled.update(zip(symbols, names.demangle(symbols), strict=True))
        self._matching.update(symbol for symbol in symbols if self._matches(self._demangled[symbol]))
        return [each for each in found if each.name in self._matching]

    def may_hold_one(self, objects: list[Path]) -> bool:
        """Whether a source is worth compiling, by the objects that it gave last time."""
        return not all(map(Path.exists, objects)) or bool(self.kernels_in(objects))

    def nearest(self) -> list[str]:
        """The names that are most like a pattern, of all that have been seen."""
        wanted = self._patterns[0].strip("*")
        families = {names.signature(each): names.family(each) for each in self._demangled.values()}
        found = _most_like(wanted.partition("<")[0], families.values())
        if "<" in wanted and found:
            found = _most_like(wanted, (each for each, family in families.items() if family == found[0]))
        return found[:_NEAREST]

    def _matches(self, demangled: str) -> bool:
        instance = names.signature(demangled).replace(" ", "")
        family = names.family(instance) if instance.startswith("_Z") else instance.partition("<")[0]
        scope = len(family) - len(family.rpartition("::")[2])
        forms = (demangled.replace(" ", ""), instance, instance[scope:], family, family[scope:])
        return any(
            each == form or fnmatch.fnmatchcase(form, each) for each in self._patterns for form in forms
        )


def _most_like(word: str, choices: Iterable[str]) -> list[str]:
    def likeness(name: str) -> float:
        return difflib.SequenceMatcher(None, word, name.replace(" ", "")).ratio()

    return sorted(sorted(set(choices)), key=likeness, reverse=True)


def try_kernels(
    run: Rebuilding, baseline: Record | None, patterns: Sequence[str], *, asm: bool
) -> TrialReport:
    session = run.session
    matcher = _Matcher(patterns, session)
    before = (
        {name: kernels.binaries_of(session, baseline, [name]) for name in baseline.targets}
        if baseline
        else {}
    )
    old = {name: matcher.kernels_in(binaries.files) for name, binaries in before.items()}
    draft, new = _draft(run, matcher, {each.name for found in old.values() for each in found})
    rows = kernels.rows_of({name: _side_by_side(old.get(name, []), found) for name, found in new.items()})
    if not rows:
        nearest = matcher.nearest()
        hint = "The nearest are:\n  " + "\n  ".join(nearest) if nearest else "The targets have no kernels."
        raise UsageError("unknown-kernel", f"no kernel matches {' or '.join(patterns)}", hint)
    listings = []
    if asm:
        now = kernels.Binaries("the draft", [path for paths in draft.files.values() for path in paths])
        earlier = kernels.binaries_of(session, baseline, baseline.targets) if baseline else None
        listings = kernels.instructions_of(session, now, earlier, rows)
    count = report.say_instances(session, draft.parts)
    session.events.say("", f"drafted in {run.took()}; nothing was installed")
    return TrialReport(
        against=baseline.id if baseline else None,
        targets={name: DraftedTarget.of(draft.compiles.get(name, [])) for name in new},
        kernels=kernels.as_changed(rows),
        instances=count,
        asm=listings,
    )


def _draft(
    run: Rebuilding, matcher: _Matcher, symbols: set[str]
) -> tuple[DeviceDraft, dict[str, list[Kernel]]]:
    """Drafts the sources that hold such kernels, or else all. An edit may bring instances that the build lacks."""
    is_narrow = True
    while True:
        options = run.options._replace(instances=Instances(frozenset(symbols), with_host=False))
        draft = pipeline.device_draft(
            run._replace(options=options), matcher.may_hold_one if is_narrow else bool
        )
        found = {name: matcher.kernels_in(paths) for name, paths in draft.files.items()}
        matching = {each.name for listed in found.values() for each in listed}
        if lacking := matching.intersection(symbol for part in draft.parts for symbol in part.left_out):
            symbols = symbols | lacking
        elif matching or not is_narrow:
            return draft, found
        else:
            is_narrow = False


def _side_by_side(old: list[Kernel], new: list[Kernel]) -> list[KernelChange]:
    """Each instance once, beside the build's of that name. Several sources may hold a copy."""
    before, after = (_by_name(each) for each in (old, new))
    return [KernelChange(before.get(key), after.get(key)) for key in before | after]


def _by_name(found: list[Kernel]) -> dict[tuple[str, str], Kernel]:
    return {
        (each.arch, key): each
        for each, key in zip(found, names.keys(each.name for each in found), strict=True)
    }

"""Which of the package's files differ from the baseline, and so have to be installed."""

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from buildkit.base import digests
from buildkit.base.digests import ABSENT
from buildkit.base.errors import some
from buildkit.install.site import Site
from buildkit.model.inputs import Input, Shipped
from buildkit.model.project import Project
from buildkit.model.record import PackageChange
from buildkit.model.snapshot import Baseline, Entry, Snapshot
from buildkit.store.builds import Store

# Per file, its digest in the checkout and in the baseline; None stands for no file.
_Changes = dict[str, tuple[str | None, str | None]]


class PackagePlan(NamedTuple):
    changes: _Changes
    digest: str
    baseline: str | None
    # What the user should know about how the changes were found.
    notes: list[str]
    warnings: list[str]
    # Where a wheel has told: for each of its files, the checkout's that it is a copy of.
    sources: dict[str, str] = {}  # noqa: RUF012

    def source_of(self, path: str, project: Project) -> str:
        return self.sources.get(path) or project.in_checkout(path)

    def matches(self, recorded: dict[str, PackageChange]) -> bool:
        now = {path: each.file.digest if each.file else None for path, each in recorded.items()}
        return self.changes == {path: (now[path], each.baseline_digest) for path, each in recorded.items()}


def digest(snapshot: Snapshot, project: Project) -> str:
    return _digest_of(_sources(snapshot, project))


def _digest_of(sources: dict[str, Entry]) -> str:
    return digests.of_names(f"{path} {entry.digest}" for path, entry in sources.items())


def _sources(snapshot: Snapshot, project: Project) -> dict[str, Entry]:
    names = (name for name in snapshot.files if name not in snapshot.looked_for)
    paths = ((project.path_from_checkout(name), name) for name in names)
    return {path: snapshot.files[name] for path, name in paths if path}


def of_wheel(site: Site, snapshot: Snapshot, read: Iterable[Input], outputs: Collection[str]) -> PackagePlan:
    """What makes the environment hold the files of the project's wheel, and no others.

    `read` are the inputs of one of its targets, which list them. `outputs` are the files of all targets
    that will be installed.
    """
    shipped = {each.path: each.source for each in read if isinstance(each, Shipped)}
    sources = {path: source for path, source in shipped.items() if source in snapshot.files}
    wanted: dict[str, str | None] = {path: snapshot.files[source].digest for path, source in sources.items()}
    if shipped:
        # A library of the old wheel stays while another of them, which may need it, is not replaced.
        is_whole = all(source or path in outputs for path, source in shipped.items())
        gone = (path for path in site.wheel.importable() if path not in shipped)
        wanted |= {path: None for path in gone if is_whole or ".so" not in os.path.basename(path)}
    changes = _by_content(site, dict(sorted(wanted.items())))
    return PackagePlan(changes, digest(snapshot, site.project), None, [], [], sources)


def plan(site: Site, store: Store, snapshot: Snapshot, baseline: Baseline | None) -> PackagePlan:
    project = site.project
    sources = _sources(snapshot, project)
    whole = _digest_of(sources)
    if not project.sources or (project.editable and not baseline):
        return PackagePlan({}, whole, None, [], [])
    # A hidden file such as `.env` may hold a secret. It counts only if git or the wheel has it.
    committed = baseline.digests if baseline else {}
    for path in [path for path in sources if "/." in project.in_wheel(path)]:
        if project.in_checkout(path) not in committed and not site.wheel.lists(path):
            del sources[path]
    if not (baseline and (baseline.installed or project.editable)):
        own = (path for path, entry in sources.items() if not (entry.ignored and _is_left_over(site, path)))
        changes = _by_content(site, {path: sources[path].digest for path in own})
        version = project.python.package_version
        why = snapshot.no_git or f"no tag or commit matches the installed version, {version}"
        note = f"no baseline ({why}): the package's files are compared by content, and none is deleted"
        return PackagePlan(changes, whole, None, [note], [])

    inside = ((project.path_from_checkout(path), value) for path, value in baseline.digests.items())
    tracked = {path: value for path, value in inside if path}

    def forms(path: str) -> tuple[str | None, ...]:
        """A file's digests as checked out and as stored. The wheel may have been made from either."""
        if not baseline.as_stored:
            return (tracked.get(path),)
        return tracked.get(path), baseline.as_stored.get(project.in_checkout(path), tracked.get(path))

    def original(path: str) -> str | None:
        present = site.original_digest(path)
        return present if present in forms(path) else tracked.get(path)

    changes, unlike = {}, []
    for path, entry in sources.items():
        if entry.digest not in forms(path):
            if not (entry.ignored and path not in tracked and _is_left_over(site, path)):
                changes[path] = (entry.digest, original(path))
        elif not project.editable and site.original_digest(path) not in forms(path):
            is_there = site.original_digest(path) != ABSENT
            if is_there and _was_copied_by_hand(site, store, path):
                changes[path] = (entry.digest, entry.digest)
            elif is_there or path.endswith(".py"):
                unlike.append(path)
    for path in tracked.keys() - sources.keys():
        # A file that `exclude` names is missing from the snapshot too, but was not deleted.
        name = project.in_checkout(path)
        if name not in snapshot.not_checked_out and not os.path.isfile(project.checkout / name):
            changes[path] = (None, original(path))
    warning = f"the installed {project.package} is not {baseline.name}: it differs in {some(sorted(unlike))}"
    warning += ". If it was made from another commit, set `baseline` in buildkit.toml to that"
    return PackagePlan(dict(sorted(changes.items())), whole, baseline.commit, [], [warning] if unlike else [])


def _by_content(site: Site, wanted: dict[str, str | None]) -> _Changes:
    """The wanted files that differ from what would be installed without buildkit."""
    originals = ((path, site.original_digest(path)) for path in wanted)
    before = {path: found for path, found in originals if found != ABSENT}
    return {path: (now, before.get(path)) for path, now in wanted.items() if now != before.get(path)}


def _is_left_over(site: Site, path: str) -> bool:
    """Whether an ignored file was left by another build: the wheel has its own, as of _version.py."""
    return site.original_digest(path) != ABSENT


def _was_copied_by_hand(site: Site, store: Store, path: str) -> bool:
    """Whether a file is an edit from one of our builds that was put in place without buildkit."""
    kept = site.originals.copy_of(path) if path in site.originals.digests else site.project.installed_at(path)
    return kept.exists() and store.objects.has_copy_of(kept) and not site.wheel.wrote(path, kept)

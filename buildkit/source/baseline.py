"""Finds the commit that the installed package was made from, and what its files hold."""

import os
import re
import tempfile

from buildkit.base import cachefile, digests
from buildkit.base.digest_index import Digests
from buildkit.base.errors import Failure, UsageError
from buildkit.model.project import Project
from buildkit.model.snapshot import Baseline
from buildkit.source import git
from buildkit.source.git import Repository
from buildkit.source.scan import Scan

_REGULAR_FILE, _LINK = "100", "120000"
_Digests = dict[str, str]


def find(project: Project, scan: Scan, known: Digests) -> tuple[Baseline | None, str | None]:
    """The baseline, and the commit that is checked out."""
    if (repository := scan.repository) is None:
        return None, None
    given = project.config.baseline
    names = [given] if given else _revisions_of_version(project)
    *commits, head = repository.commits([*names, "HEAD"])
    name, commit = next(((name, each) for name, each in zip(names, commits, strict=True) if each), ("", head))
    if given and not name:
        hint = "Correct it, or fetch it: git fetch --tags."
        raise UsageError("baseline", f"baseline: git knows no revision '{given}' in {project.checkout}", hint)
    if not commit:
        return None, None
    scanned = scan.snapshot.files
    attributes = (scanned[path].digest for path in scanned if path.endswith(".gitattributes"))
    rules = digests.of_names([*attributes, *map(known.file, repository.rules)])
    return Baseline(name or "HEAD", commit, bool(name), *_digests(project, repository, commit, rules)), head


def _revisions_of_version(project: Project) -> list[str]:
    """The revisions that the installed version may name: a commit, as in 0.18.2.dev3+g1a2b3c4, or a tag."""
    python = project.python
    if project.editable and not python.package_version:
        return []
    release, _, local = (python.package_version or "").partition("+")
    names = [python.commit, *re.findall(r"(?:^|\.)g([0-9a-f]{6,})", local)]
    if release:
        names += [f"v{release}", release, f"{project.package}-{release}"]
    return [name for name in names if name]


def _digests(project: Project, repository: Repository, commit: str, rules: str) -> tuple[_Digests, _Digests]:
    """A commit's digests as checked out and as stored. `rules` stands for how git converts files."""
    paths, blobs = (project.work.path.parent / name for name in ("baseline", "blobs"))
    by_path: _Digests
    as_stored: _Digests
    saved_for, by_path, as_stored = cachefile.load(paths) or ("", {}, {})
    if saved_for != commit + rules:
        by_path.clear()
        by_path, by_blob = _read_tree(repository, commit, cachefile.load(blobs) or {})
        cachefile.save(blobs, by_blob)
        converted = _converted(repository, commit, list(by_path))
        as_stored = {path: by_path[path] for path, digest in converted.items() if digest != by_path[path]}
        by_path |= converted
        cachefile.save(paths, (commit + rules, by_path, as_stored))
    return by_path, as_stored


def _converted(repository: Repository, commit: str, paths: list[str]) -> dict[str, str]:
    try:
        if not (paths := repository.converted(paths)):
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            folder = repository.check_out(commit, paths, scratch)
            return {path: digests.of_file(folder / path) for path in paths}
    except git.Unusable as error:
        hint = "Install the filter that .gitattributes names, or repair the repository."
        raise Failure("git", f"git could not check out the baseline {commit[:12]}: {error}", hint) from None


def _read_tree(repository: Repository, commit: str, known: _Digests) -> tuple[_Digests, _Digests]:
    """The digests of a commit's files, by path and by blob. Blobs that are `known` are not read again."""
    try:
        rows = repository.tree(commit)
        blobs = {path: blob for mode, blob, path in rows if mode.startswith(_REGULAR_FILE)}
        links = {path: blob for mode, blob, path in rows if mode == _LINK}
        by_blob = {blob: known.get(blob, "") for blob in blobs.values()}
        new = [blob for blob, digest in by_blob.items() if not digest]
        by_blob |= zip(new, map(digests.of_bytes, repository.contents(new)), strict=True)
        targets = dict(zip(links, map(os.fsdecode, repository.contents(links.values())), strict=True))
    except git.Unusable as error:
        hint = "Repair the repository, or fetch that commit whole."
        raise Failure("git", f"git could not read the baseline {commit[:12]}: {error}", hint) from None
    by_path = {path: by_blob[blob] for path, blob in blobs.items()}
    return by_path | _behind_links(targets, by_path), by_blob


def _behind_links(targets: dict[str, str], by_path: dict[str, str]) -> dict[str, str]:
    """The digests of what links lead to, by the links' paths: the overlay and a wheel hold copies of it."""
    found: _Digests = {}
    for link, target in [*targets.items()] * 2:  # The second round is for a link to a link.
        real = os.path.normpath(os.path.join(os.path.dirname(link), target))
        behind = (each for each in (*by_path.items(), *found.items()) if f"{each[0]}/".startswith(f"{real}/"))
        found |= {link + path[len(real) :]: digest for path, digest in behind}
    return found

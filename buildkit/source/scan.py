"""Walks the checkout and hashes what changed, many requests at a time if the disk is far away."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from buildkit.base import mounts, stats, units
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.base.errors import UsageError
from buildkit.base.stats import Signature
from buildkit.model.project import Project
from buildkit.model.snapshot import Entry, Snapshot
from buildkit.source import git, selection


class Scan(NamedTuple):
    snapshot: Snapshot
    repository: git.Repository | None
    signatures: dict[str, Signature]
    # The folders that were walked, as absolute paths.
    folders: list[str]
    # Those that could not be, and in which git neither tracks nor ignores anything.
    unreadable: list[str]


class _Listing(NamedTuple):
    # Empty for the top folder; else with a trailing slash.
    folder: str
    files: list[str]
    folders: list[str]
    unreadable: bool = False


def scan(
    project: Project, digests: Digests, outputs: Collection[str] = (), looked_for: Collection[str] = ()
) -> Scan:
    """`outputs` are files that buildkit installed in the checkout. `looked_for` count whatever they are."""
    remote = mounts.is_remote(project.checkout)
    if remote:
        _read_server_clock(project, digests)
    repository, no_git = None, None
    try:
        repository = git.open_repository(project.checkout, digests)
        tracked, sparse = repository.tracked()
        if not tracked:
            raise git.Unusable("git tracks no file here")
    except git.Unusable as reason:
        repository, no_git, tracked, sparse = None, str(reason), set(), set()
    listings = _walk(project, digests, remote, git.folders(tracked))
    unreadable = [listing.folder for listing in listings if listing.unreadable]
    paths = (listing.folder + name for listing in listings for name in listing.files)
    try:
        untracked = [*(path for path in paths if path not in tracked), *unreadable]
        ignored = repository.ignored(untracked) if repository else set()
    except git.Unusable as reason:
        repository, no_git, ignored = None, str(reason), set()
    left_out = {listing.folder for listing in listings if not (listing.files or listing.folders)} - {""}

    def is_wanted(path: str) -> bool:
        if path in tracked:
            return True
        if path in outputs or selection.is_junk(path):
            return False
        if path.endswith(".so") or (path in ignored and not selection.looks_like_source(path)):
            left_out.add(path)
            return False
        return True

    def stat_folder(listing: _Listing) -> list[tuple[str, Signature]]:
        names = [name for name in listing.files if is_wanted(listing.folder + name)]
        found = stats.signatures(f"{project.checkout}/{listing.folder}"[:-1], names) if names else []
        return [
            (listing.folder + name, signature)
            for name, signature in zip(names, found, strict=True)
            if signature
        ]

    signatures = {}
    for found in stats.each(stat_folder, listings, remote=remote):
        for path, signature in found:
            if selection.is_bulk_data(
                path, (status := stats.unpack(signature)).size, ignored=path in ignored
            ):
                left_out.add(path)
            elif stat.S_ISREG(status.mode):
                signatures[path] = signature
    is_excluded, added = selection.excluder(project.config.exclude), set()
    for path in looked_for:
        if path not in signatures and path not in outputs and not is_excluded(path):
            if present := digests.seen.note(f"{project.checkout}/{path}"):
                added.add(path)
            if present and stat.S_ISREG(stats.unpack(present).mode):
                signatures[path] = present
    hashed = _hash(project, signatures, digests, remote)
    files = {
        path: Entry(digest, bool(stats.unpack(signatures[path]).mode & stat.S_IXUSR), path in ignored)
        for path, digest in hashed.items()
        if digest != ABSENT
    }
    folders = [
        f"{project.checkout}/{listing.folder}"[:-1]
        for listing in listings
        if not selection.is_skipped_folder(listing.folder[:-1])
    ]
    snapshot = Snapshot(
        files, no_git, frozenset(left_out), frozenset(added), frozenset(sparse - files.keys())
    )
    return Scan(
        snapshot, repository, signatures, folders, [path for path in unreadable if path not in ignored]
    )


def _hash(
    project: Project, signatures: dict[str, Signature], digests: Digests, remote: bool
) -> dict[str, str]:
    root = f"{project.checkout}/"
    hashed = {
        path: digests.remembered(root + path, signature) or "" for path, signature in signatures.items()
    }
    unknown = [path for path, digest in hashed.items() if not digest]
    for path in unknown:
        if (size := stats.unpack(signatures[path]).size) > selection.LARGEST_FILE:
            message = f"{path} is {units.size(size)}, and the limit for a file is 1 GiB"
            raise UsageError("limit", message, "Name it under exclude in buildkit.toml.")

    def read(path: str) -> str:
        if not digests.seen.is_settled(root + path, signatures[path]):
            digests.seen.unsettled.add(root + path)
        return digests.known_as(root + path, signatures[path])

    try:
        return hashed | dict(zip(unknown, stats.each(read, unknown, remote=remote), strict=True))
    except PermissionError as error:
        hint = "Make it readable, or name it under exclude in buildkit.toml."
        raise UsageError("permission", f"{error.filename} cannot be read", hint) from None


def _walk(project: Project, digests: Digests, remote: bool, tracked: set[str]) -> list[_Listing]:
    """A folder that is skipped is listed as empty. None that has `tracked` files is skipped."""
    is_excluded = selection.excluder(project.config.exclude)
    ours = {f"{path}/" for path in (project.state_dir, project.work.cache.parent)}

    def list_folder(folder: str) -> _Listing:
        listing, path = _Listing(folder, [], []), f"{project.checkout}/{folder}"
        may_skip = bool(folder) and folder[:-1] not in tracked
        if may_skip and selection.is_skipped_folder(folder[:-1]):
            return listing
        digests.seen.note(path[:-1])
        try:
            # With the dot, it must also be possible to reach what is listed.
            with os.scandir(f"{path}.") as iterator:
                entries = list(iterator)
        except stats.MISSING:
            return listing
        except PermissionError:
            if may_skip and tracked:
                return listing._replace(unreadable=True)
            hint = "Make it readable, or name it under exclude in buildkit.toml."
            raise UsageError("permission", f"{path[:-1]} cannot be listed", hint) from None
        if may_skip and selection.is_generated_folder({entry.name for entry in entries}):
            return listing
        for entry in entries:
            child, place = folder + entry.name, path + entry.name
            if entry.is_symlink():
                # What a link leads to can come and go without a trace in this folder.
                digests.seen.note(place)
                if not os.path.exists(place) or _leads_back(place, project):
                    continue
            if not entry.is_dir():
                if not is_excluded(child):
                    listing.files.append(entry.name)
            elif not (is_excluded(f"{child}/") or f"{place}/" in ours) and (
                child in tracked or not selection.is_junk_folder(child)
            ):
                listing.folders.append(f"{child}/")
        return listing

    listings: list[_Listing] = []
    level = [""]
    while level:
        found = stats.each(list_folder, level, remote=remote)
        listings += found
        level = [folder for listing in found for folder in listing.folders]
        _refuse_too_many(listings)
    return listings


def _leads_back(link: str, project: Project) -> bool:
    """Whether following a link would reach a folder that the walk is already in."""
    target, folder = os.path.realpath(link) + "/", link
    while len(folder := os.path.dirname(folder)) >= len(str(project.checkout)):
        if f"{os.path.realpath(folder)}/".startswith(target):
            return True
    return False


def _refuse_too_many(listings: list[_Listing]) -> None:
    if sum(len(listing.files) + 1 for listing in listings) > selection.MOST_FILES:
        counts: Counter[str] = Counter()
        for listing in listings:
            counts[listing.folder.partition("/")[0]] += len(listing.files) + 1
        raise UsageError(
            "limit",
            f"the checkout has over {selection.MOST_FILES:,} files, most of them in {counts.most_common(1)[0][0]}/",
            "Name what the build does not need under exclude in buildkit.toml.",
        )


def _read_server_clock(project: Project, digests: Digests) -> None:
    """A network disk stamps files by its own clock, which may be behind ours."""
    with contextlib.suppress(OSError):
        (clock := project.state_dir / "clock").touch()
        if (status := clock.stat()).st_dev == project.checkout.stat().st_dev:
            digests.seen.use_clock(project.checkout, status.st_ctime_ns)

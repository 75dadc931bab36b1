"""Walks the checkout and hashes what changed, many requests at a time if the disk is far away."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from buildkit.base import mounts, stats, units
from buildkit.base.digests import ABSENT, Digests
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


class _Listing(NamedTuple):
    # Empty for the top folder; else with a trailing slash.
    folder: str
    files: list[str]
    folders: list[str]


def scan(project: Project, digests: Digests, outputs: Collection[str] = ()) -> Scan:
    """`outputs` are files that buildkit installed in the checkout, which are no sources."""
    remote = mounts.is_remote(project.checkout)
    if remote:
        _read_server_clock(project, digests)
    listings = _walk(project, digests, remote)
    paths = (listing.folder + name for listing in listings for name in listing.files)
    repository, no_git = None, None
    try:
        repository = git.open_repository(project.checkout, digests)
        tracked = repository.tracked()
        if not tracked:
            raise git.Unusable("git tracks no file here")
        ignored = repository.ignored([path for path in paths if path not in tracked])
    except git.Unusable as reason:
        repository, no_git, tracked, ignored = None, str(reason), set(), set()

    def is_wanted(path: str) -> bool:
        if path in tracked:
            return True
        hidden = path in ignored and not selection.looks_like_source(path)
        return not (hidden or path in outputs or selection.is_junk(path))

    def stat_folder(listing: _Listing) -> list[tuple[str, Signature]]:
        names = [name for name in listing.files if is_wanted(listing.folder + name)]
        found = stats.signatures(f"{project.checkout}/{listing.folder}"[:-1], names) if names else []
        return [
            (listing.folder + name, signature)
            for name, signature in zip(names, found, strict=True)
            if signature
        ]

    signatures = {
        path: signature
        for found in stats.each(stat_folder, listings, remote=remote)
        for path, signature in found
        if stat.S_ISREG((status := stats.unpack(signature)).mode)
        and not selection.is_bulk_data(path, status.size, ignored=path in ignored)
    }
    hashed = _hash(project, signatures, digests, remote)
    files = {
        path: Entry(digest, bool(stats.unpack(signatures[path]).mode & stat.S_IXUSR), path in ignored)
        for path, digest in hashed.items()
        if digest != ABSENT
    }
    folders = [f"{project.checkout}/{listing.folder}"[:-1] for listing in listings]
    return Scan(Snapshot(files, no_git), repository, signatures, folders)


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
        if not digests.is_settled(root + path, signatures[path]):
            digests.doubt(root + path)
        return digests.known_as(root + path, signatures[path])

    try:
        return hashed | dict(zip(unknown, stats.each(read, unknown, remote=remote), strict=True))
    except PermissionError as error:
        hint = "Make it readable, or name it under exclude in buildkit.toml."
        raise UsageError("permission", f"{error.filename} cannot be read", hint) from None


def _walk(project: Project, digests: Digests, remote: bool) -> list[_Listing]:
    is_excluded = selection.excluder(project.config.exclude)
    ours = {f"{path}/" for path in (project.state_dir, project.work.cache.parent)}

    def list_folder(folder: str) -> _Listing:
        listing, path = _Listing(folder, [], []), f"{project.checkout}/{folder}"
        digests.note(path[:-1])
        with contextlib.suppress(*stats.MISSING, PermissionError), os.scandir(path) as iterator:
            entries = list(iterator)
            if folder and selection.is_generated_folder([entry.name for entry in entries]):
                return listing
            for entry in entries:
                child = folder + entry.name
                if entry.is_symlink():
                    # What a link leads to can come and go without a trace in this folder.
                    digests.note(entry.path)
                    if not os.path.exists(entry.path) or _leads_back(entry.path, project):
                        continue
                if not entry.is_dir():
                    if not is_excluded(child):
                        listing.files.append(entry.name)
                elif not (
                    selection.is_skipped_folder(child) or is_excluded(f"{child}/") or f"{entry.path}/" in ours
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
            digests.use_clock(project.checkout, status.st_ctime_ns)

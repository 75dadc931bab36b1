"""Walks the checkout, picks the files that belong in the overlay, and hashes those that changed."""

import contextlib
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from buildkit.base import mounts, stats, units
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.base.errors import UsageError
from buildkit.base.stats import Signature
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES, Entry, Snapshot
from buildkit.source import git

_MOST_FILES = 200_000
LARGEST_FILE = 1 << 30
# Weights and ignored files above this size are left out until a build looks for them.
LARGEST_DATA = 16 << 20

_SKIPPED_FOLDERS = re.compile(
    r"(^|/)(\.hg|CMakeFiles|node_modules|\.tox|\.nox|\.eggs|\.cache|\.hypothesis|\.ipynb_checkpoints|\.\w+_cache"
    r"|[^/]*\.egg-info|build/(lib|temp|bdist|__editable__)\.[^/]*)$|^(\.deps|build/(lib|temp|bdist)(\.[^/]*)?)$"
)
_JUNK_FOLDERS = re.compile(r"(^|/)(\.git|\.buildkit(-transaction[^/]*)?|[^/]*\.buildkit-tmp|__pycache__)$")
# Editors' droppings and buildkit's own files.
_JUNK = re.compile(
    r"(^|/)(\.git|CMakeCache\.txt|4913|\.#[^/]*|#[^/]*#|\.nfs[0-9a-f]+|\.fuse_hidden\w+|\.goutputstream-\w+"
    r"|\.DS_Store|compile_commands\.json|core(\.\d+)?)$"
    r"|(~|\.sw[a-px]|\.py[co]|___jb_(tmp|old)___|\.buildkit(-tmp)?)$"
)
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz", ".npy", ".h5", ".whl")
# vLLM's .gitignore hides *.hip and *_hip*, which catches real sources of every kind.
_SOURCE_LIKE = (
    *SOURCE_SUFFIXES,
    *(".py", ".pyi", ".pyx", ".pxd", ".pxi", ".in", ".jinja", ".json", ".yaml", ".yml", ".lds", ".map"),
)
_PATH = re.compile(r"[^\s\"'`‘’<>():,;]+")
_COMPLAINT = re.compile(
    r"(?i)no such file|not found|cannot find|could not find|missing|does not exist|cannot open|can't open"
)
# CMake names the file a few lines below its complaint.
_LINES_AROUND = 3
_UNREADABLE_HINT = "Make it readable, or name it under exclude in buildkit.toml."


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
    """Takes a snapshot, without the `outputs` that buildkit installed there, and with all `looked_for`."""
    root, remote = f"{project.checkout}/", mounts.is_remote(project.checkout)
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
    listings = _walk(project, digests, remote, git.folders(tracked) | {""} if tracked else set())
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
        if path in outputs or is_junk(path):
            return False
        if path.endswith(".so") or (path in ignored and not path.endswith(_SOURCE_LIKE)):
            left_out.add(path)
            return False
        return True

    def stat_folder(listing: _Listing) -> list[tuple[str, Signature]]:
        names = [name for name in listing.files if is_wanted(listing.folder + name)]
        found = stats.signatures((root + listing.folder)[:-1], names) if names else []
        return [(listing.folder + name, each) for name, each in zip(names, found, strict=True) if each]

    signatures = {}
    for found in stats.each(stat_folder, listings, remote=remote):
        for path, signature in found:
            status = stats.unpack(signature)
            if status.size > LARGEST_DATA and _is_data(path, ignored=path in ignored):
                left_out.add(path)
            elif stat.S_ISREG(status.mode):
                signatures[path] = signature
    is_excluded, added = _excluder(project.config.exclude), set()
    for path in looked_for:
        if path not in signatures and path not in outputs and not is_excluded(path):
            if present := digests.seen.note(root + path):
                added.add(path)
            if present and stat.S_ISREG(stats.mode(present)):
                signatures[path] = present
    files = {
        path: Entry(digest, bool(stats.mode(signatures[path]) & stat.S_IXUSR), path in ignored)
        for path, digest in _hash(root, signatures, digests, remote).items()
        if digest != ABSENT
    }
    folders = [(root + each.folder)[:-1] for each in listings if not is_skipped_folder(each.folder[:-1])]
    not_checked_out = frozenset(sparse - files.keys())
    snapshot = Snapshot(files, no_git, frozenset(left_out), frozenset(added), not_checked_out)
    unreadable = [path for path in unreadable if path not in ignored]
    return Scan(snapshot, repository, signatures, folders, unreadable)


def is_skipped_folder(path: str) -> bool:
    return bool(_JUNK_FOLDERS.search(path) or _SKIPPED_FOLDERS.search(path))


def is_junk(path: str) -> bool:
    return bool(_JUNK.search(path))


def left_out_named_in(output: list[str], project: Project, snapshot: Snapshot) -> set[str]:
    """The left-out files that a failed build complains of. A name will do: a tool may not say where it looked."""
    places = (number for number, line in enumerate(output) if _COMPLAINT.search(line))
    near = (line for at in places for line in output[max(at - _LINES_AROUND, 0) : at + _LINES_AROUND])
    text = "\n".join(near).replace(f"{project.work.overlay}/", "")
    words = {word.rstrip(".") for word in _PATH.findall(text)}
    names = {os.path.basename(word) for word in words} - {""}
    found = {path for path in snapshot.left_out if os.path.basename(path) in names}
    found |= {word for word in words if snapshot.is_unwalked(word) and (project.checkout / word).is_file()}
    return {path for path in found if ".." not in path.split("/")} - snapshot.files.keys()


def _is_generated_folder(names: Collection[str]) -> bool:
    """Whether these are the names in a build tree or a Python environment. One stray file makes neither."""
    is_build_tree = "CMakeCache.txt" in names and "CMakeFiles" in names
    is_environment = "conda-meta" in names or ("pyvenv.cfg" in names and "bin" in names)
    return (is_build_tree or is_environment) and "CMakeLists.txt" not in names


def _is_data(path: str, *, ignored: bool) -> bool:
    return path.endswith(_WEIGHTS) or (ignored and not path.endswith(SOURCE_SUFFIXES))


def _excluder(patterns: list[str]) -> Callable[[str], bool]:
    """A test for the config's `exclude`. Folders are asked about with a trailing slash."""
    if not patterns:
        return lambda path: False
    import pathspec

    return pathspec.GitIgnoreSpec.from_lines(re.sub(r"^\./", "/", line) for line in patterns).match_file


def _hash(root: str, signatures: dict[str, Signature], digests: Digests, remote: bool) -> dict[str, str]:
    hashed = {path: digests.remembered(root + path, found) or "" for path, found in signatures.items()}
    unknown = [path for path, digest in hashed.items() if not digest]
    for path in unknown:
        if (size := stats.unpack(signatures[path]).size) > LARGEST_FILE:
            message = f"{path} is {units.size(size)}, and the limit for a file is 1 GiB"
            raise UsageError("limit", message, "Name it under exclude in buildkit.toml.")

    def read(path: str) -> str:
        if not digests.seen.is_settled(root + path, signatures[path]):
            digests.seen.unsettled.add(root + path)
        return digests.known_as(root + path, signatures[path])

    try:
        return hashed | dict(zip(unknown, stats.each(read, unknown, remote=remote), strict=True))
    except PermissionError as error:
        raise UsageError("permission", f"{error.filename} cannot be read", _UNREADABLE_HINT) from None


def _walk(project: Project, digests: Digests, remote: bool, tracked: set[str]) -> list[_Listing]:
    """Lists every folder. One that is skipped is listed as empty; none that has `tracked` files is.

    Without git, `tracked` is empty.
    """
    is_excluded = _excluder(project.config.exclude)
    ours = {f"{path}/" for path in (project.state_dir, project.work.cache.parent)}

    def list_folder(folder: str) -> _Listing:
        listing, path = _Listing(folder, [], []), f"{project.checkout}/{folder}"
        may_skip = bool(folder) and folder[:-1] not in tracked
        if may_skip and is_skipped_folder(folder[:-1]):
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
            raise UsageError("permission", f"{path[:-1]} cannot be listed", _UNREADABLE_HINT) from None
        if may_skip and _is_generated_folder({entry.name for entry in entries}):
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
            elif is_excluded(f"{child}/") or f"{place}/" in ours:
                continue
            elif child in tracked or not _JUNK_FOLDERS.search(child):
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
    if sum(len(listing.files) + 1 for listing in listings) > _MOST_FILES:
        counts: Counter[str] = Counter()
        for listing in listings:
            counts[listing.folder.partition("/")[0]] += len(listing.files) + 1
        fullest = counts.most_common(1)[0][0]
        message = f"the checkout has over {_MOST_FILES:,} files, most of them in {fullest}/"
        hint = "Name what the build does not need under exclude in buildkit.toml."
        raise UsageError("limit", message, hint)


def _read_server_clock(project: Project, digests: Digests) -> None:
    """Learns the clock by which a network disk stamps files, as it may be behind ours."""
    clock = project.state_dir / "clock"
    with contextlib.suppress(OSError):
        clock.touch()
        status = clock.stat()
        if status.st_dev == project.checkout.stat().st_dev:
            digests.seen.use_clock(project.checkout, status.st_ctime_ns)

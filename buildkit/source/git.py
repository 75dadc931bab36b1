"""The quick questions to git, asked on every scan.

They read only the index and the refs, since `git status` takes many seconds on a network disk, and
they avoid GitPython, whose import takes longer than they do.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from buildkit.base import process
from buildkit.base.digests import Digests
from buildkit.base.errors import BuildkitError


class Unusable(Exception):
    """git cannot tell us about this checkout, which never means that nothing changed."""


class Repository(NamedTuple):
    checkout: Path
    # The checkout's place in the repository: empty, or ending in a slash.
    prefix: str

    def tracked(self) -> set[str]:
        return _split(_run(self.checkout, "ls-files", "-z", "--recurse-submodules"))

    def ignored(self, paths: list[str]) -> set[str]:
        if not paths:
            return set()
        # git refuses to look behind a link, so those paths go by the link's own name.
        links = {folder for folder in _folders(paths) if (self.checkout / folder).is_symlink()}
        asked = {
            path: min((link for link in links if path.startswith(f"{link}/")), default=path) for path in paths
        }
        listing = "\0".join(f"./{path}" for path in set(asked.values()))
        hidden = _split(
            _run(self.checkout, "check-ignore", "-z", "--stdin", "--no-index", input=listing, also=1)
        )
        return {path for path, name in asked.items() if f"./{name}" in hidden}

    def tree(self, commit: str) -> Iterator[tuple[str, str, str]]:
        """The mode, blob and path of each of a commit's files in the checkout."""
        for row in re.finditer(
            r"(\d+) \w+ (\w+)\t([^\0]+)", _run(self.checkout, "ls-tree", "-r", "-z", commit)
        ):
            yield row[1], row[2], row[3]

    def commits(self, revisions: list[str]) -> list[str | None]:
        """The commit that each revision names, if any."""
        listing = "".join(f"{' '.join(revision.split())}^{{commit}}\n" for revision in revisions)
        lines = _run(self.checkout, "cat-file", "--batch-check=%(objectname)", input=listing).splitlines()
        return [None if " " in line else line for line in lines]


def open_repository(checkout: Path, digests: Digests) -> Repository:
    # A scan depends on these through the tracked names, the ignore rules and the baseline.
    state = (
        "HEAD",
        "index",
        "packed-refs",
        "refs/tags",
        "refs/heads",
        "logs/HEAD",
        "FETCH_HEAD",
        "info/exclude",
    )
    arguments = [word for name in state for word in ("--git-path", name)]
    prefix, *paths = _run(checkout, "rev-parse", "--show-prefix", *arguments).split("\n")[:-1]
    for path in paths:
        digests.note(os.path.normpath(checkout / path))
    return Repository(checkout, prefix)


def environment() -> dict[str, str]:
    """Without what a hook or a wrapper may have set to point git at another repository."""
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in elsewhere}
    return env | {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}


def _run(checkout: Path, *arguments: str, input: str = "", also: int = 0) -> str:
    try:
        done = process.run(["git", *arguments], cwd=checkout, env=environment(), input=input)
    except BuildkitError:
        raise Unusable("git is not installed") from None
    if done.code not in (0, also):
        reason = done.stderr.strip().partition("\n")[0].removeprefix("fatal: ")
        if "dubious ownership" in reason:
            reason += f"; to allow it: git config --global --add safe.directory {process.quote([checkout])}"
        raise Unusable("not a git repository" if reason.startswith("not a git") else reason)
    return done.stdout


def _split(listing: str) -> set[str]:
    return set(filter(None, listing.split("\0")))


def _folders(paths: list[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders

"""The questions to git. None writes in the repository.

They read only the index, the refs and the objects, since `git status` takes many seconds on a network disk.
"""

import functools
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from buildkit.base import git_questions, process
from buildkit.base.digest_index import Digests
from buildkit.base.errors import BuildkitError

# For an index of our own, which must hold every file, and in one piece.
_WHOLE_INDEX = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
# A scan depends on these files of git's through the tracked names, the ignore rules and the baseline.
_REFS = ("HEAD", "packed-refs", "refs/tags", "refs/heads", "logs/HEAD", "FETCH_HEAD")
_STATE = (*_REFS, "index", "info/exclude", "info/attributes", "config")


class Unusable(Exception):
    """git cannot tell us about this checkout, which never means that nothing changed."""


class Repository(NamedTuple):
    checkout: Path
    # The checkout's place in the repository: empty, or ending in a slash.
    prefix: str
    # The files of git's own that say how it converts what it checks out.
    rules: list[str]

    def tracked(self) -> tuple[set[str], set[str]]:
        """All tracked files, and those of them that git does not expect in a sparse checkout."""
        rows = _split(_run(self.checkout, "ls-files", "-z", "-t", "--recurse-submodules"))
        return {row[2:] for row in rows}, {row[2:] for row in rows if row[0] == "S"}

    def staged_changes(self, commit: str) -> set[str]:
        """The files in which the index differs from a commit."""
        arguments = ("--cached", "--relative", "--name-only", "-z", commit)
        return _split(_run(self.checkout, "diff-index", *arguments))

    def converted(self, paths: list[str]) -> list[str]:
        """The files whose bytes git may change as it checks them out, such as their line endings."""
        setting = _run(self.checkout, "config", "--get", "core.autocrlf", also=1).strip().lower()
        if setting not in ("", "false", "input"):
            return paths
        attributes = ("text", "crlf", "eol", "ident", "filter", "working-tree-encoding")
        listing = _run(self.checkout, "check-attr", "-z", "--stdin", *attributes, input="\0".join(paths))
        rows = re.finditer(r"([^\0]*)\0[^\0]*\0(?:unspecified|unset|([^\0]*))\0", listing)
        return list(dict.fromkeys(row[1] for row in rows if row[2] is not None))

    def check_out(self, commit: str, paths: list[str], scratch: str) -> Path:
        """Writes some of a commit's files in a scratch folder, and returns the checkout's place there."""
        env = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_LFS_SKIP_SMUDGE": "1"}
        _run(self.checkout, *_WHOLE_INDEX, "read-tree", commit, env=env)
        arguments = ("checkout-index", "-z", "--stdin", f"--prefix={scratch}/files/")
        _run(self.checkout, *_WHOLE_INDEX, *arguments, input="\0".join(paths), env=env)
        return Path(scratch, "files", self.prefix)

    def between(self, versions: list[tuple[str, Path]], scratch: str) -> str:
        """The diff from one commit with a patch applied to another. Nothing is written in the repository."""
        env = self._writing_to(scratch)
        top, trees = self.checkout.joinpath(*[".."] * self.prefix.count("/")), []
        git = functools.partial(_run, top, *_WHOLE_INDEX, env=env)
        for commit, patch in versions:
            git("read-tree", f"{commit}:{self.prefix}")
            if patch.stat().st_size:
                git("apply", "--cached", "--whitespace=nowarn", str(patch))
            trees.append(git("write-tree").strip())
        return git("diff-tree", "--patch", "-r", *trees)

    def patch(self, commit: str, copies: Path, changed: list[str]) -> bytes:
        """The diff from a commit to the `changed` files in `copies`, where a missing one is deleted."""
        tree, output = f"{commit}:{self.prefix}", copies.with_name("patch")
        env = self._writing_to(str(copies.parent))
        git_dir = _run(self.checkout, "rev-parse", "--absolute-git-dir")[:-1]
        options = [f"--git-dir={git_dir}", "--work-tree=.", *_WHOLE_INDEX]
        options += ["-c", "core.fsmonitor=false", "-c", "core.safecrlf=false"]
        git = functools.partial(_run, copies, *options, env=env)
        git("read-tree", tree)
        git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", input="\0".join(changed))
        form = ("--patch", "--binary", "--ignore-submodules", f"--output={output}")
        git("diff-index", "--cached", *form, tree)
        return output.read_bytes()

    def _writing_to(self, scratch: str) -> dict[str, str]:
        objects = self.checkout / _run(self.checkout, "rev-parse", "--git-path", "objects")[:-1]
        own = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_OBJECT_DIRECTORY": scratch}
        # In quotes, as a colon would end the path.
        return own | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": json.dumps(str(objects), ensure_ascii=False)}

    def contents(self, blobs: Iterable[str]) -> Iterator[bytes]:
        command, env = ["git", "cat-file", "--batch"], git_questions.environment()
        with process.started(command, cwd=self.checkout, env=env, stdin=PIPE, stderr=DEVNULL) as child:
            assert child.stdin and isinstance(child.stdout, io.TextIOWrapper)
            for blob in blobs:
                print(blob, file=child.stdin, flush=True)
                size = child.stdout.buffer.readline().rpartition(b" ")[2].strip()
                if not size.isdigit():
                    raise Unusable(f"it lacks the object {blob}")
                yield child.stdout.buffer.read(int(size) + 1)[:-1]
            child.communicate()

    def ignored(self, paths: list[str]) -> set[str]:
        if not paths:
            return set()
        # git refuses to look behind a link, so those paths go by the link's own name.
        links = {folder for folder in folders(paths) if (self.checkout / folder).is_symlink()}
        asked = {path: min((to for to in links if path.startswith(f"{to}/")), default=path) for path in paths}
        listing = "\0".join(f"./{path}" for path in set(asked.values()))
        arguments = ("check-ignore", "-z", "--stdin", "--no-index")
        hidden = _split(_run(self.checkout, *arguments, input=listing, also=1))
        return {path for path, name in asked.items() if f"./{name}" in hidden}

    def tree(self, commit: str) -> list[tuple[str, str, str]]:
        """The mode, blob and path of each of a commit's files in the checkout."""
        listing = _run(self.checkout, "ls-tree", "-r", "-z", commit)
        return re.findall(r"(\d+) \w+ (\w+)\t([^\0]+)", listing)

    def commits(self, revisions: list[str]) -> list[str | None]:
        """The commit that each revision names, if any."""
        listing = "".join(f"{' '.join(revision.split())}^{{commit}}\n" for revision in revisions)
        lines = _run(self.checkout, "cat-file", "--batch-check=%(objectname)", input=listing).splitlines()
        return [None if " " in line else line for line in lines]


def open_repository(checkout: Path, digests: Digests) -> Repository:
    arguments = [word for name in _STATE for word in ("--git-path", name)]
    prefix, *paths = _run(checkout, "rev-parse", "--show-prefix", *arguments).split("\n")[:-1]
    paths = [os.path.normpath(checkout / path) for path in paths]
    for path in paths:
        digests.seen.note(path)
    return Repository(checkout, prefix, [*paths[-2:], os.path.expanduser("~/.gitconfig")])


def _run(checkout: Path, *arguments: str, input: str = "", also: int = 0, env: process.Env = None) -> str:
    """What git prints. `also` is an exit code that is no failure either."""
    env = {**git_questions.environment(), **(env or {})}
    try:
        done = process.run(["git", *arguments], cwd=checkout, env=env, input=input)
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


def folders(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found
